//! The metrics of the shovels and federation links that this node runs.

use super::queues::label;
use super::text::Page;
use crate::links::{Kind, Report, State};

pub fn write_total(links: &[Report], page: &mut Page) {
    let none = String::new;
    let states =
        [State::Starting, State::Running, State::Blocked(none()), State::Failed(none()), State::Paused(none())];
    for (name, help, is_shovel) in [
        ("rabbitmq_shovel_dynamic", "Shovels in this state", true),
        ("rabbitmq_federation_links", "Federation links in this state", false),
    ] {
        page.family(name, "gauge", help);
        let own = links.iter().filter(|link| (link.plan.subject.kind == Kind::Shovel) == is_shovel);
        for state in states.iter().map(|state| state.name(is_shovel)) {
            let count = own.clone().filter(|link| link.status.state.name(is_shovel) == state).count();
            page.sample(&[("status", state)], count);
        }
    }
}

pub fn write_each(links: &[Report], page: &mut Page) {
    let mut write = |name, kind, help, value: fn(&Report) -> u64| {
        page.family(name, kind, help);
        for link in links {
            let plan = &link.plan;
            let names = [&plan.subject.vhost, &plan.subject.name, &plan.parameter.name, &plan.remote_name];
            let [vhost, name, upstream, source] = names.map(|name| label(name));
            let federated = |kind| [("vhost", &*vhost), (kind, &*name), ("upstream", &*upstream), ("source", &*source)];
            match plan.subject.kind {
                Kind::Shovel => page.sample(&[("vhost", &vhost), ("shovel", &name)], value(link)),
                Kind::Exchange => page.sample(&federated("exchange"), value(link)),
                Kind::Queue => page.sample(&federated("queue"), value(link)),
            }
        }
    };
    write("leveret_link_running", "gauge", "1 while the link runs, and is not blocked", |link| {
        (link.status.state == State::Running).into()
    });
    write("leveret_link_forwarded_total", "counter", "Messages that the destination has taken", |link| {
        link.status.forwarded
    });
    write("leveret_link_pending", "gauge", "Messages that the link holds", |link| link.status.held as u64);
}
