use understudy_core::{Member, MemberId};

use super::*;
use crate::Hooks;

struct App {
    lifecycle: Lifecycle,
    orders: Orders,
    now: Instant,
}

fn member() -> Member {
    Member { id: MemberId(1), name: "pod".into(), ip: [127, 0, 0, 1].into() }
}

fn lead(term: u64) -> Duty {
    Duty::Lead { term: Term(term), me: member() }
}

fn follow(term: u64) -> Duty {
    Duty::Follow { term: Term(term), primary: Some(member()) }
}

fn resign(term: u64) -> Duty {
    Duty::Resign { term: Term(term), by: Instant::NEVER }
}

impl App {
    fn new(hot: bool, hooks: Hooks) -> Self {
        let orders = Orders { hot, hooks, restart_in_office: true, ..Orders::default() };
        Self { lifecycle: Lifecycle::default(), orders, now: Instant::ZERO }
    }

    fn replicating() -> Self {
        let hook = |name: &str| Some(Hook { name: name.into(), command: vec![], timeout: STABLE });
        let [promote, follow, demote] = ["promote", "follow", "demote"].map(hook);
        Self::new(true, Hooks { promote, follow, demote, position: None })
    }

    /// The steps that `duty` brings about, when the one named `failing` fails once.
    fn steps_with(&mut self, duty: Duty, mut failing: &str) -> String {
        self.orders.duty = duty;
        let mut names = Vec::new();
        loop {
            let step = self.lifecycle.next(self.now, &self.orders);
            match step {
                Step::Settled | Step::Wait(Instant::NEVER) => return names.join(" "),
                Step::Wait(until) => self.now = until,
                _ => {}
            }
            let name: String =
                format!("{step:?}").chars().take_while(char::is_ascii_alphabetic).collect();
            let outcome =
                if name == failing { Err(std::mem::take(&mut failing).into()) } else { Ok(()) };
            self.lifecycle.begin(&step);
            self.lifecycle.finish(self.now, &self.orders, &step, outcome);
            self.lifecycle.on_ready(true);
            names.push(name);
        }
    }

    fn steps(&mut self, duty: Duty) -> String {
        self.steps_with(duty, "")
    }
}

#[test]
fn a_cold_app_runs_only_in_office() {
    let mut app = App::new(false, Hooks::default());
    assert_eq!(app.steps(follow(1)), "");
    assert_eq!(app.steps(lead(2)), "Start Promote");
    assert_eq!(app.steps(resign(2)), "Stop");
    assert_eq!(app.steps(follow(3)), "");
}

#[test]
fn a_deposed_app_is_killed_even_if_it_leads_the_next_term() {
    let mut app = App::new(true, Hooks::default());
    app.steps(lead(1));
    assert_eq!(app.steps(lead(2)), "Kill Start Promote");
    assert_eq!(app.steps(follow(3)), "Kill Start Follow");
    assert_eq!(app.lifecycle.leads(), None);
}

#[test]
fn hooks_move_a_hot_app_between_roles_without_a_restart() {
    let mut app = App::replicating();
    assert_eq!(app.steps(follow(1)), "Start Follow");
    assert_eq!(app.steps(follow(2)), "Follow");
    assert_eq!(app.steps(lead(3)), "Promote");
    assert_eq!(app.steps(resign(3)), "Demote");
    assert_eq!(app.steps(lead(3)), "Promote", "an abandoned move is undone");
    app.steps(resign(3));
    assert_eq!(app.steps(follow(4)), "Follow");
}

#[test]
fn a_failed_demote_kills_and_a_failed_follow_is_tried_again() {
    let mut app = App::replicating();
    app.steps(lead(1));
    assert_eq!(app.steps_with(resign(1), "Demote"), "Demote Kill");
    assert_eq!(app.steps_with(follow(2), "Follow"), "Wait Start Follow Wait Follow");
}

#[test]
fn an_app_that_died_in_office_stays_down_until_another_leads() {
    let mut app = App::replicating();
    app.orders.restart_in_office = false;
    app.steps(lead(1));
    app.lifecycle.on_failure(app.now, "exited".into());
    assert_eq!(app.steps(lead(1)), "Kill");
    assert_eq!(app.steps(Duty::Follow { term: Term(1), primary: None }), "");
    assert_eq!(app.steps(follow(2)), "Wait Start Follow");
}

#[test]
fn restarts_slow_down_until_the_app_has_been_stable() {
    let mut app = App::new(false, Hooks::default());
    app.steps(lead(1));
    let mut crash_after = |uptime| {
        app.now += uptime;
        let crashed = app.now;
        app.lifecycle.on_failure(crashed, "exited".into());
        app.steps(lead(1));
        (app.now - crashed).as_millis()
    };
    let pauses = [Duration::ZERO, Duration::ZERO, Duration::ZERO, STABLE].map(&mut crash_after);
    assert_eq!(pauses, [100, 200, 400, 100]);
}
