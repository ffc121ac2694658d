//! `leveret top`: `figures` asks the broker, `tables` lays its answers out, and `screen` is the terminal.

mod figures;
mod screen;
mod tables;

use std::io::{self, IsTerminal};
use std::num::NonZeroU64;
use std::sync::mpsc::{self, TryRecvError};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;

use self::figures::Figures;
use self::screen::Screen;
use super::arguments::Top;
use super::output::{format_table, write_out};
use super::progress::Progress;
use crate::cli::terminal::escape_controls;
use crate::server::Error;

/// How many queues, consumers and stalls a view has at most.
const ROWS_MAX: usize = 10;
/// The screen says so if an answer is this much overdue.
const PATIENCE: Duration = Duration::from_secs(2);

pub fn top(top: &Top) -> Result<(), Error> {
    if !(0.1..=3600.0).contains(&top.interval) {
        return Err(Error::new(format!("--interval must be from 0.1 to 3600 seconds, got {}", top.interval)));
    }
    let interval = Duration::from_secs_f64(top.interval);
    let figures = Figures::start(top.target().connect()?, top.vhost.clone(), interval)?;
    let count = top.count.map(NonZeroU64::get).or(top.once.then_some(1));
    if io::stdout().is_terminal() && !top.json && count != Some(1) {
        show_live(figures, count.unwrap_or(u64::MAX), interval)
    } else {
        print_views(figures, count.unwrap_or(1), top.json)
    }
}

fn print_views(mut figures: Figures, count: u64, as_json: bool) -> Result<(), Error> {
    for number in 0..count {
        let view = figures.next_view()?;
        let text = if as_json {
            escape_controls(&view.to_string()) + "\n"
        } else {
            format!("{}{}", if number > 0 { "\n" } else { "" }, format_table(&tables::lay_out(&view, None))?)
        };
        if !write_out(&text)? {
            break;
        }
    }
    Ok(())
}

fn show_live(mut figures: Figures, mut count: u64, interval: Duration) -> Result<(), Error> {
    // A wrong vhost is an error like any other command's. Later ones may pass, as when the broker restarts.
    let mut view = figures.next_view()?;
    let (sender, views) = mpsc::sync_channel::<Result<Value, String>>(0);
    // A thread of its own asks, so that the keys still work while the broker does not answer.
    thread::spawn(move || while sender.send(figures.next_view().map_err(|error| error.to_string())).is_ok() {});
    let (signals, mut screen) = (Progress::start()?, Screen::open());
    let (mut answered, mut trouble) = (Instant::now(), None);
    while count > 0 && !signals.is_cancelled() {
        let silence = answered.elapsed();
        let status = match &trouble {
            _ if silence > interval + PATIENCE => format!("no answer for {} s", silence.as_secs()),
            Some(trouble) => format!("out of date: {trouble}"),
            None => "q quits".into(),
        };
        let mut rows = tables::lay_out(&view, Some(screen.height()));
        rows[0][0] += &format!(" ({status})");
        screen.draw(&format_table(&rows)?).map_err(Error::new)?;
        if screen.wait_for_quit() {
            break;
        }
        match views.try_recv() {
            Ok(Ok(next)) => (view, trouble, answered, count) = (next, None, Instant::now(), count - 1),
            Ok(Err(error)) => (trouble, answered) = (Some(error), Instant::now()),
            Err(TryRecvError::Empty) => {}
            Err(TryRecvError::Disconnected) => break,
        }
    }
    Ok(())
}
