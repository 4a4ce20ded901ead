//! One member of a group. This file only wires the parts together.
//!
//! There are two threads. The control thread talks to Kubernetes, the kubelet's probes, the other
//! members' elections and the supervisor, so that no amount of traffic can delay a heartbeat. The
//! main thread carries the traffic and the replication, and conducts each term of office.

mod admin;
mod api;
mod app;
mod conductor;
mod credentials;
mod elector;
mod files;
mod kubernetes;
mod notify;
mod pod;
mod replication;
mod reporter;
mod sessions;
mod space;
mod state;
mod traffic;

use std::sync::Arc;

use anyhow::Context;
use prometheus_client::registry::Registry;
use tokio::runtime::{Builder, Handle};
use tokio::signal::unix::{SignalKind, signal};
use tracing::{Level, info};
use understudy_core::Member;

use crate::admin::Admin;
use crate::app::App;
use crate::conductor::{Conductor, Senses};
use crate::elector::Elector;
use crate::kubernetes::Kubernetes;
use crate::pod::Pod;
use crate::replication::Replication;
use crate::state::State;

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let level = std::env::var("LOG_LEVEL").unwrap_or_default().parse();
    understudy_crds::logging::start(level.unwrap_or(Level::INFO));
    let pod = Arc::new(Pod::from_environment()?);
    let mut terminate = signal(SignalKind::terminate())?;
    let control = start_control_thread()?;

    let (app, admin, network, kubernetes) = {
        let _on_control_thread = control.enter();
        let app = App::start().context("cannot install the supervisor")?;
        (app, Admin::start()?, credentials::network(pod.ip)?, Kubernetes::start(&pod)?)
    };
    let volume = tokio::select! {
        volume = kubernetes.own_volume(&pod) => volume?,
        _ = terminate.recv() => return Ok(()),
    };
    let directory = &pod.settings.state_directory;
    let state = State::open(directory, volume.as_ref().map_or(&pod.uid, |claim| &claim.uid))
        .with_context(|| format!("cannot use {}", directory.display()))?;
    let me = Member { id: state.id, name: pod.name.as_str().into(), ip: pod.ip };
    info!(id = %me.id, group = pod.settings.group, "starting");

    let (elector, election) = Elector::new(me, &pod, volume, state, kubernetes.clone());
    let senses = Senses::new(&pod, &kubernetes, &election, &app);
    let replication = Replication::start(&pod, &network, &election, &kubernetes, &app).await?;
    let barrier = replication.files.as_ref().map(|files| files::barrier(files, &kubernetes));
    let proxy = traffic::start(&pod, &network, &election, barrier, &kubernetes)?;
    let elector = control.spawn(elector.run(network, replication.progress(), app.grants.clone()));

    let mut registry = Registry::with_prefix("understudy");
    proxy.register_metrics(&mut registry);
    replication.sessions.register_metrics(&mut registry);
    let mut routes =
        api::routes(senses.clone(), election.mandate.clone(), replication.clone(), proxy.clone());
    if let Some(files) = &replication.files {
        files.register_metrics(&mut registry);
        routes = routes.merge(files.api());
    }
    api::serve(routes.merge(proxy.api())).await?;
    admin.attach(senses.clone(), election.mandate.clone(), registry);

    let problems = [replication.problems(), vec![space::watch()]].concat();
    let conductor = Conductor::new(pod.clone(), senses.clone(), election, app, proxy, replication);
    control.spawn(reporter::run(pod, kubernetes, senses, conductor.report(), problems));
    tokio::select! {
        () = conductor.run(terminate) => Ok(()),
        stopped = elector => stopped?.context("the election has stopped"),
    }
}

fn start_control_thread() -> std::io::Result<Handle> {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    let thread = std::thread::Builder::new().name("control".into());
    thread.spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(handle)
}
