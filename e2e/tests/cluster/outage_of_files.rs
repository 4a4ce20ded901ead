//! Apps with files, whose nodes lose power.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};
use tokio::process::Command;
use tokio::time::{sleep, timeout};
use understudy_e2e::cluster::{self, run};
use understudy_e2e::{Fault, Site, millis, secs, sized, until};

use crate::acknowledged::writes_lost;

#[tokio::test]
#[ignore = "takes half an hour"]
async fn long_no_confirmed_write_is_lost_in_a_hundred_faults() {
    let site = Site::exclusive("hundred").await;
    let kinds = [Fault::PowerCut, Fault::Partition, Fault::KilledSidecar, Fault::Isolation];
    let faults = Vec::from_iter(kinds.into_iter().cycle().take(sized("FAULTS", 100) as usize));
    assert_eq!(writes_lost(&site, "{}", &faults).await, 0);
}

#[tokio::test]
#[ignore = "the control for the test above"]
async fn long_with_local_acknowledgement_a_power_cut_loses_writes() {
    let site = Site::exclusive("control").await;
    assert!(writes_lost(&site, "acknowledge: Local", &[Fault::PowerCut; 20]).await > 0);
}

#[tokio::test]
async fn gitea_keeps_all_that_it_confirmed_through_a_power_cut_and_a_rollout() {
    let site = Site::exclusive("gitea").await;
    run(Command::new(cluster::path("e2e/load-images")).arg("--gitea"), "").await.unwrap();
    cluster::control(&["volumes", "2"]).await;
    site.apply_example("gitea.yaml").await;
    let old = site.healthy("gitea", 3).await.remove(0);
    let user = User::register(&site, &old.name).await;

    let power_cut = Fault::PowerCut.during(&site, "gitea", &old, async {
        site.successor("gitea", &old).await;
        user.makes_progress().await;
    });
    user.works_during(async {
        user.makes_progress().await;
        power_cut.await;
    })
    .await;
    user.finds_everything(&site).await;

    let failures = user.works_during(async {
        site.kubectl("rollout restart statefulset/gitea").await;
        site.kubectl("rollout status statefulset/gitea --timeout 180s").await;
        user.makes_progress().await;
    });
    assert_eq!(failures.await, [""; 0], "a rollout fails no request");
    user.finds_everything(&site).await;
}

/// Somebody who is logged in, files tickets, and pushes branches.
struct User {
    server: SocketAddr,
    token: String,
    home: PathBuf,
    tickets: Mutex<BTreeSet<String>>,
    branches: Mutex<BTreeSet<String>>,
}

impl User {
    async fn register(site: &Site, primary: &str) -> Self {
        let password = format!("{:x}", rand::random::<u128>());
        let create = "gitea --config /var/lib/gitea/app.ini admin user create --username ada \
                      --email ada@local.test --must-change-password=false --access-token";
        let created =
            site.kubectl(&format!("exec {primary} -- {create} --password {password}")).await;
        let token =
            created.split_whitespace().find(|word| word.len() == 40).expect(&created).into();
        let home = cluster::state().join(&site.namespace);
        std::fs::create_dir(&home).unwrap();
        let (tickets, branches) = Default::default();
        let user = Self { server: site.service("gitea").await, token, home, tickets, branches };

        let form = format!("user_name=ada&password={password}");
        user.curl("/user/login", &["--cookie-jar", "cookies", "--data", &form]).await.unwrap();
        user.api("/user/repos", Some(json!({"name": "notes"}))).await.unwrap();
        user.git(&["init", "--quiet"]).await.unwrap();
        user
    }

    async fn curl(&self, path: &str, arguments: &[&str]) -> Result<String, String> {
        let mut curl = Command::new("curl");
        curl.current_dir(&self.home).args(["-fsS", "--noproxy", "*", "--max-time", "30"]);
        run(curl.args(arguments).arg(format!("http://{}{path}", self.server)), "").await
    }

    async fn api(&self, path: &str, body: Option<Value>) -> Result<Value, String> {
        let (token, body) =
            (format!("Authorization: token {}", self.token), body.map(|it| it.to_string()));
        let mut arguments = vec!["--header", &token];
        arguments.extend(body.iter().flat_map(|body| ["--json", body]));
        let reply = self.curl(&format!("/api/v1{path}"), &arguments).await?;
        serde_json::from_str(&reply).map_err(|error| error.to_string())
    }

    async fn git(&self, arguments: &[&str]) -> Result<String, String> {
        let mut git = Command::new("git");
        git.current_dir(&self.home).env("HOME", &self.home).env("no_proxy", "*");
        git.args(["-c", "user.name=ada", "-c", "user.email=ada@local.test"]).args(arguments);
        timeout(secs(30), run(&mut git, "")).await.map_err(|_| "git timed out")?
    }

    fn remote(&self) -> String {
        format!("http://ada:{}@{}/ada/notes.git", self.token, self.server)
    }

    async fn file_ticket(&self, name: String) -> Result<(), String> {
        self.api("/repos/ada/notes/issues", Some(json!({"title": name}))).await?;
        self.tickets.lock().unwrap().insert(name);
        Ok(())
    }

    async fn push(&self, name: String) -> Result<(), String> {
        std::fs::write(self.home.join(&name), name.repeat(100)).unwrap();
        self.git(&["add", &name]).await.unwrap();
        self.git(&["commit", "--quiet", "--message", &name]).await.unwrap();
        let commit = self.git(&["rev-parse", "HEAD"]).await.unwrap();
        self.git(&["push", &self.remote(), &format!("HEAD:refs/heads/{name}")]).await?;
        self.branches.lock().unwrap().insert(format!("{}\trefs/heads/{name}", commit.trim()));
        Ok(())
    }

    /// Returns the failures. Requests that are under way at the end may finish.
    async fn works_during(&self, meanwhile: impl Future<Output = ()>) -> Vec<String> {
        let (done, failures) = (AtomicBool::new(false), Mutex::new(Vec::new()));
        let work = async |pushes: bool| {
            for _ in (0..10_000).take_while(|_| !done.load(Ordering::Relaxed)) {
                let name = format!("n{:x}", rand::random::<u64>());
                let outcome =
                    if pushes { self.push(name).await } else { self.file_ticket(name).await };
                failures.lock().unwrap().extend(outcome.err());
                sleep(millis(50)).await;
            }
        };
        let meanwhile = async {
            meanwhile.await;
            done.store(true, Ordering::Relaxed);
        };
        tokio::join!(meanwhile, work(false), work(true));
        failures.into_inner().unwrap()
    }

    async fn makes_progress(&self) {
        let counts = || [&self.tickets, &self.branches].map(|it| it.lock().unwrap().len());
        let before = counts();
        until("tickets and pushes to be confirmed", async || {
            (counts()[0] > before[0] + 5 && counts()[1] > before[1] + 1).then_some(())
        })
        .await;
    }

    async fn finds_everything(&self, site: &Site) {
        let primary = site.healthy("gitea", 3).await.remove(0);
        let mut tickets = self.tickets.lock().unwrap().clone();
        println!("looking for {} tickets on {}", tickets.len(), primary.name);
        for page in 1.. {
            let path = format!("/repos/ada/notes/issues?limit=50&page={page}");
            let Value::Array(listed) = self.api(&path, None).await.unwrap() else { panic!() };
            if listed.is_empty() {
                break;
            }
            listed.iter().for_each(|it| _ = tickets.remove(it["title"].as_str().unwrap()));
        }
        assert_eq!(tickets, BTreeSet::new(), "confirmed tickets are missing");

        let (refs, mut branches) = (
            self.git(&["ls-remote", &self.remote()]).await.unwrap(),
            self.branches.lock().unwrap().clone(),
        );
        println!("looking for {} branches", branches.len());
        refs.lines().for_each(|line| _ = branches.remove(line));
        assert_eq!(branches, BTreeSet::new(), "confirmed pushes are missing");
        let repository = "/var/lib/gitea/data/gitea-repositories/ada/notes.git";
        site.kubectl(&format!("exec {} -- git --git-dir {repository} fsck --strict", primary.name))
            .await;

        let status = ["--cookie", "cookies", "--output", "page", "--write-out", "%{http_code}"];
        assert_eq!(self.curl("/user/settings", &status).await.unwrap(), "200", "still logged in");
    }
}
