//! Runs `leveret-bench`, and reads what it prints.

use std::process::{Child, Command, Output, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;

/// For a run that must not give up because the machine is busy.
pub const PATIENT: &str = "--patience 300";

pub fn bench(flags: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_leveret-bench"));
    command.args(flags.split_whitespace());
    command
}

pub fn load(uri: &str, flags: &str) -> Output {
    bench(flags).args(["--uri", uri]).output().unwrap()
}

pub fn errors(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

pub fn printed(output: Output) -> String {
    assert!(output.status.success(), "{}", errors(&output));
    String::from_utf8(output.stdout).unwrap()
}

/// The report of a run that must succeed.
pub fn report(uri: &str, flags: &str) -> Value {
    serde_json::from_str(&printed(load(uri, &format!("--json {PATIENT} {flags}")))).unwrap()
}

pub fn counts(report: &Value) -> [u64; 3] {
    ["published", "confirmed", "received"].map(|count| report[count].as_u64().unwrap())
}

pub fn number(report: &Value, pointer: &str) -> u64 {
    report.pointer(pointer).and_then(Value::as_f64).unwrap_or_else(|| panic!("no {pointer} in {report}")) as u64
}

#[track_caller]
pub fn assert_refused(output: &Output, cause: &str) {
    assert_eq!(output.status.code(), Some(1), "{}", errors(output));
    assert!(errors(output).contains(cause), "{}", errors(output));
}

/// A run in the background, which does not outlive its test.
pub struct Running(Option<Child>);

impl Running {
    pub fn start(flags: &str) -> Self {
        Self(Some(bench(flags).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()))
    }

    /// Also returns if the run ends.
    #[track_caller]
    pub fn wait_until(&mut self, condition: impl Fn() -> bool) {
        let deadline = Instant::now() + Duration::from_secs(300);
        while !condition() && self.0.as_mut().unwrap().try_wait().unwrap().is_none() {
            assert!(Instant::now() < deadline, "the run did not get there");
            thread::sleep(Duration::from_millis(5));
        }
    }

    pub fn signal(&mut self, name: &str) {
        let child = self.0.as_mut().unwrap();
        assert!(child.try_wait().unwrap().is_none(), "the run has ended");
        printed(Command::new("sh").args(["-c", &format!("kill -{name} {}", child.id())]).output().unwrap());
    }

    pub fn finish(mut self) -> (Output, Value) {
        let output = self.0.take().unwrap().wait_with_output().unwrap();
        let report = serde_json::from_slice(&output.stdout).unwrap_or_default();
        (output, report)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(child) = &mut self.0 {
            child.kill().ok();
            child.wait().ok();
        }
    }
}
