//! The commands that come in place of a first frame.

use understudy_log::Role;
use understudy_sessions::Sessions;

/// Clients choose their features by the number at the start.
const VERSION: &str = concat!("3.8.0-understudy-", env!("CARGO_PKG_VERSION"));

/// `None` if `word` is no command but a frame's length.
pub(crate) fn answer(word: &[u8; 4], sessions: &Sessions, is_trusted: bool) -> Option<String> {
    let word = str::from_utf8(word).ok().filter(|_| word.iter().all(u8::is_ascii_lowercase))?;
    let leads = matches!(*sessions.log().role().borrow(), Role::Primary { .. });
    let mode = if leads { "leader" } else { "follower" };
    let (serving, store) = (sessions.has_primary(), sessions.store());
    let (revision, keys) = (store.revision(), store.key_count());
    Some(match word {
        "ruok" => "imok".into(),
        _ if !is_trusted => refusal(word),
        "isro" => if serving { "rw" } else { "null" }.into(),
        "envi" => format!("Environment:\nzookeeper.version={VERSION}\n"),
        "srvr" | "stat" | "mntr" | "conf" if !serving => {
            "This ZooKeeper instance is not currently serving requests\n".into()
        }
        "srvr" | "stat" => format!(
            "Zookeeper version: {VERSION}\nZxid: {revision:#x}\nMode: {mode}\nNode count: {keys}\n"
        ),
        "mntr" => format!(
            "zk_version\t{VERSION}\nzk_server_state\t{mode}\nzk_znode_count\t{keys}\n\
             zk_approximate_data_size\t{}\nzk_global_sessions\t{}\n",
            store.key_bytes(),
            store.sessions().len(),
        ),
        "conf" => format!(
            "minSessionTimeout={}\nmaxSessionTimeout={}\n",
            sessions.negotiate(std::time::Duration::ZERO).as_millis(),
            sessions.negotiate(std::time::Duration::MAX).as_millis(),
        ),
        _ => refusal(word),
    })
}

fn refusal(word: &str) -> String {
    format!("{word} is not executed because it is not in the whitelist.\n")
}
