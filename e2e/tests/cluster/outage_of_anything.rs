//! Long runs that leave the choice of trouble to chance.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};

use rand::prelude::*;
use understudy_e2e::{Fault, Load, Site, Specimen, http, millis, secs, sized, until};

use crate::moves::{WRITES, assert_unnoticed};

/// `FAULTS` says how many, and `SEED` which.
#[tokio::test]
#[ignore = "long"]
async fn long_random_faults_never_make_two_primaries_and_always_end_in_one() {
    let site = Site::exclusive("chaos").await;
    let app = Specimen::stateful_set(&site, 3).with_state_volume().await.apply(&site).await;
    let mut rng = StdRng::seed_from_u64(sized("SEED", 0));
    let mut tally = BTreeMap::<_, u32>::new();
    site.healthy("app", 3).await;
    let load = Load::start(site.service("own").await, &["/write"; 2], secs(3));
    for round in 0..sized("FAULTS", 200) {
        let members = site.healthy("app", 3).await;
        // Faults that strike the primary find the most.
        let victim = &members[*[0, 0, 0, 1, 2].choose(&mut rng).unwrap()];
        let fault = *Fault::ALL.choose(&mut rng).unwrap();
        let lasting = millis(rng.random_range(200..5000));
        println!("{round}: {fault:?} of {} for {lasting:?}", victim.name);
        fault.strike(&site, "app", victim, lasting).await;
        *tally.entry(fault).or_default() += 1;

        until("every member to reach a primary", async || {
            for member in site.healthy("app", 3).await {
                http::Client::new(secs(3))
                    .send("GET", member.address(app.port), "/", "")
                    .await
                    .ok()?;
            }
            Some(())
        })
        .await;
    }
    app.assert_delivered_once(&load.stop().await);
    app.assert_never_ran_twice();
    println!("{} terms, after {tally:?}", site.term("app").await);
}

#[tokio::test]
#[ignore = "long"]
async fn long_ten_minutes_of_saturated_cores_cause_no_failover() {
    let site = Site::exclusive("busy").await;
    let app = Specimen::stateful_set(&site, 3).apply(&site).await;
    site.healthy("app", 3).await;
    let term = site.term("app").await;
    let load = Load::start(site.service("own").await, &WRITES, secs(40));

    static BUSY: AtomicBool = AtomicBool::new(true);
    for _ in 0..4 * std::thread::available_parallelism().unwrap().get() {
        std::thread::spawn(|| while std::hint::black_box(BUSY.load(Ordering::Relaxed)) {});
    }
    tokio::time::sleep(secs(600)).await;
    BUSY.store(false, Ordering::Relaxed);

    assert_unnoticed(&app, load).await;
    assert_eq!((site.term("app").await, app.events("start").len()), (term, 1));
}
