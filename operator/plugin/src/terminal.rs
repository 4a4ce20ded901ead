//! What reaches the user's terminal.

use std::io::{self, BufRead, Write};

use comfy_table::{Table, presets};
use jiff::Timestamp;

/// Text from the cluster must not be able to steer the terminal.
pub(crate) fn plain(text: &str) -> String {
    text.replace(|it: char| it.is_control() && it != '\n', "\u{fffd}")
}

/// A reader that has had enough, such as `head`, is no error.
pub(crate) fn print(text: &str) -> anyhow::Result<()> {
    match io::stdout().write_all(plain(text).as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => std::process::exit(0),
        outcome => Ok(outcome?),
    }
}

/// Columns as kubectl prints them.
pub(crate) fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header.to_vec()).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 3)));
    table.trim_fmt() + "\n"
}

pub(crate) fn age(since: Timestamp) -> String {
    match Timestamp::now().duration_since(since).as_secs().max(0) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

/// Anything but yes, the end of input included, is no.
pub(crate) fn confirm(question: &str) -> anyhow::Result<()> {
    eprint!("{} [y/N] ", plain(question));
    let answer = io::stdin().lock().lines().next().transpose()?.unwrap_or_default();
    anyhow::ensure!(matches!(&*answer.trim().to_lowercase(), "y" | "yes"), "nothing was changed");
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn escapes_do_not_reach_the_terminal() {
        assert_eq!(super::plain("a\x1b[2J\r\nb"), "a\u{fffd}[2J\u{fffd}\nb");
    }
}
