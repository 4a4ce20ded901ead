//! What an upload or a busy file nearby costs the replies that have nothing to do with it.

use std::fs::{self, File};
use std::io::Write;
use std::net::SocketAddr;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use tokio::task::spawn_blocking;
use tokio::time::sleep;
use understudy_e2e::{Member, Site, Upload, http, millis, secs};

use crate::replies::{alone, replicated};
use crate::wrk::{Run, WRITE, wrk};
use crate::{median, tree};

const ROUNDS: usize = 3;
const SECONDS: u32 = 3;
const NAME: &str = "neighbour";
const PIECE: usize = 64 << 10;
/// No neighbour takes more steps, which bounds an upload to 4 GiB.
const MAX_STEPS: u32 = 65_536;

#[derive(Clone, Copy)]
enum Neighbour {
    Nothing,
    Upload,
    /// The app's own file, kept open, which gains so many bytes in each step.
    Appended(usize),
    Rewritten,
}

/// A name, what it does, and how many steps it takes in a second.
const CASES: [(&str, Neighbour, u32); 8] = [
    ("Nothing", Neighbour::Nothing, 1),
    ("An upload of 10 MiB a second", Neighbour::Upload, 160),
    ("An upload of 100 MiB a second", Neighbour::Upload, 1600),
    ("An upload at full speed", Neighbour::Upload, u32::MAX),
    ("A log that gains 1,000 lines a second", Neighbour::Appended(200), 1000),
    ("A file of 64 KiB, rewritten 100 times a second", Neighbour::Rewritten, 100),
    ("A file to which the app adds 10 MiB a second", Neighbour::Appended(PIECE), 160),
    ("A file to which the app adds 100 MiB a second", Neighbour::Appended(PIECE), 1600),
];

struct Figures {
    writes: Run,
    /// Of an upload: its MiB a second, and the slowest write from then until its reply, in ms.
    upload: Option<[f64; 2]>,
}

impl Neighbour {
    /// Runs until `stop` is dropped. An upload returns its MiB a second.
    fn run(
        self,
        (member, app): (Member, SocketAddr),
        rate: u32,
        stop: mpsc::Receiver<()>,
    ) -> Option<f64> {
        let (start, path, piece) = (Instant::now(), member.data(NAME), [1; PIECE]);
        let steps = (0..MAX_STEPS).take_while(|step| {
            let due = start + secs(u64::from(*step)) / rate;
            let wait = due.saturating_duration_since(Instant::now());
            stop.recv_timeout(wait) == Err(RecvTimeoutError::Timeout)
        });
        match self {
            Self::Nothing => {}
            Self::Appended(bytes) => {
                let mut file = File::options().append(true).open(path).unwrap();
                steps.for_each(|_| file.write_all(&piece[..bytes]).unwrap());
            }
            Self::Rewritten => steps.for_each(|it| fs::write(&path, [it as u8; PIECE]).unwrap()),
            Self::Upload => {
                let mut upload = Upload::start(app, NAME);
                steps.for_each(|_| upload.send(&piece));
                let mebibytes = (upload.bytes >> 20) as f64;
                upload.finish();
                return Some(mebibytes / start.elapsed().as_secs_f64());
            }
        }
        None
    }

    async fn beside(self, member: &Member, app: SocketAddr, rate: u32) -> Figures {
        member.write(NAME, "");
        let ((stop, stopped), place) = (mpsc::channel(), (member.clone(), app));
        let neighbour = spawn_blocking(move || self.run(place, rate, stopped));
        sleep(millis(200)).await;
        let writes = wrk(format!("http://{app}/ledger/wal"), 1, SECONDS, WRITE).await;
        drop(stop);
        let (client, mut slowest) = (http::Client::new(secs(60)), Duration::ZERO);
        while !neighbour.is_finished() {
            let (id, sent) = (rand::random::<u64>().to_string(), Instant::now());
            client.send("POST", app, "/ledger/wal", &id).await.unwrap();
            slowest = slowest.max(sent.elapsed());
        }
        let upload = neighbour.await.unwrap().map(|rate| [rate, slowest.as_secs_f64() * 1e3]);
        fs::remove_file(member.data(NAME)).unwrap();
        http::get(app, "/").await.unwrap();
        tree::settle(&member.data("")).await;
        Figures { writes, upload }
    }
}

pub(crate) async fn run() {
    let sites = [Site::shared("alone").await, Site::shared("neighbours").await];
    let apps = [alone(&sites[0]).await, replicated(&sites[1]).await];
    println!(
        "## Replies beside an upload or a busy file

One client writes as under [held replies](#held-replies) for {SECONDS} s, while something else is written to
the same volume. Each cell has the app alone, and then replicated to three members. Figures are the
medians of {ROUNDS} rounds. An upload's end is from its last byte to its reply.

| Beside | Median write, ms | 99th percentile | Slowest | Upload, MiB a second | Slowest at its end |
|---|--:|--:|--:|--:|--:|"
    );
    let only = std::env::args().nth(2).unwrap_or_default();
    for (name, neighbour, rate) in CASES.into_iter().filter(|case| case.0.contains(&only)) {
        let mut rounds = [Vec::new(), Vec::new()];
        for _ in 0..ROUNDS {
            for ((member, app), rounds) in apps.iter().zip(&mut rounds) {
                rounds.push(neighbour.beside(member, *app, rate).await);
            }
        }
        let cell = |figure: fn(&Figures) -> Option<f64>| {
            let medians = rounds.iter().filter_map(|rounds| {
                let median = median(rounds.iter().map(figure).collect::<Option<_>>()?);
                Some(format!("{median:.*}", usize::from(median < 100.0)))
            });
            Vec::from_iter(medians).join(" / ")
        };
        let cells = [
            cell(|it| Some(it.writes.median / 1e3)),
            cell(|it| Some(it.writes.p99 / 1e3)),
            cell(|it| Some(it.writes.worst / 1e3)),
            cell(|it| Some(it.upload?[0])),
            cell(|it| Some(it.upload?[1])),
        ];
        println!("| {name} | {} |", cells.join(" | "));
    }
}
