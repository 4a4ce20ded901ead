//! The benchmarks of the proxy, on the cluster. The argument is `cost` or `balance`.

mod balance;
mod cost;
mod load;

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    match std::env::args().nth(1).as_deref() {
        Some("cost") => cost::run(&std::env::args().nth(2).unwrap_or_default()).await,
        Some("balance") => balance::run().await,
        _ => anyhow::bail!("choose cost or balance"),
    }
}
