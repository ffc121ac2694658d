//! Plots of latency logs and of sweeps.

use std::fs;
use std::path::Path;
use std::process::Output;

use tempfile::TempDir;

use crate::run::{assert_refused, bench, printed, report};
use crate::server::Server;

fn plot(directory: &Path, files: &[&str]) -> Output {
    bench("plot -o plot.svg --title a<b").args(files).current_dir(directory).output().unwrap()
}

#[test]
fn logs_and_sweeps_are_plotted() {
    let (relay, directory) = (Server::relay(), TempDir::new().unwrap());
    let (directory, svg) = (directory.path(), || fs::read_to_string(directory.path().join("plot.svg")).unwrap());
    for log in ["first.hlog", "second.hlog"] {
        printed(
            bench("-C 2000 -c 50 --hdr-log").arg(directory.join(log)).args(["--uri", &relay.uri]).output().unwrap(),
        );
    }
    printed(plot(directory, &["first.hlog", "second.hlog"]));
    for text in ["a&lt;b", "first", "second confirms", "99.9%"] {
        assert!(svg().contains(text), "{text}");
    }

    let sweep = report(&relay.uri, "-C 100 --sweep 5000,50000");
    assert_eq!([&sweep[0]["target_per_second"], &sweep[1]["target_per_second"]], [5000.0, 50000.0]);
    fs::write(directory.join("floor.json"), sweep.to_string()).unwrap();
    printed(plot(directory, &["floor.json"]));
    assert!(svg().contains("floor p99"));

    assert_refused(&plot(directory, &["floor.json", "first.hlog"]), "cannot share a plot");
    assert_refused(&plot(directory, &["plot.svg"]), "not an HdrHistogram log");
}
