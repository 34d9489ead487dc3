//! The commands on a terminal, which `script` provides.

use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::support::*;

struct Terminal {
    child: Child,
    screen: Arc<Mutex<Vec<u8>>>,
}

impl Terminal {
    fn open(sidecar: &Sidecar, arguments: &str) -> Self {
        let command = format!(
            "stty cols 200 rows 50; exec {} {arguments} --url http://{}",
            env!("CARGO_BIN_EXE_afterwrite"),
            sidecar.address
        );
        let mut script = Command::new("script");
        script
            .args(["-qec", &command, "/dev/null"])
            .env("TERM", "xterm")
            .env("XDG_STATE_HOME", sidecar.path("state"));
        let mut child = script.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (screen, mut output) = (Arc::new(Mutex::new(Vec::new())), child.stdout.take().unwrap());
        let shared = screen.clone();
        std::thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(len @ 1..) = output.read(&mut bytes) {
                shared.lock().extend(&bytes[..len]);
            }
        });
        Self { child, screen }
    }

    /// Waits for each text in turn, and forgets what came up to its end.
    #[track_caller]
    fn press(&mut self, keys: &str, expected: &[&str]) {
        self.child.stdin.as_mut().unwrap().write_all(keys.as_bytes()).unwrap();
        for text in expected {
            wait_until(&format!("{text:?} on the screen"), || {
                let mut screen = self.screen.lock();
                let at = screen.windows(text.len()).position(|shown| shown == text.as_bytes());
                at.map(|at| drop(screen.drain(..at + text.len()))).is_some()
            });
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
        if std::thread::panicking() {
            eprintln!("--- screen\n{:?}", String::from_utf8_lossy(&self.screen.lock()));
        }
    }
}

#[test]
fn the_prompt_has_several_lines_completion_tables_carets_queries_and_a_history_without_secrets() {
    const PROMPT: &str = "afterwrite> ";
    let sidecar = Sidecar::new(Sidecar::WAL_SOURCE).started();
    let mut terminal = Terminal::open(&sidecar, "query");
    terminal.press("", &[PROMPT]);
    terminal.press("CREATE TRIGGER `my-trigger` AFTER INSERT ON root.a\r", &["  -> "]);
    let own = format!(
        "WITH ('endpoint' = 'http://127.0.0.1:{}', 'username' = 'u', 'password' = 'hunter2');\r",
        free_port()
    );
    terminal.press(&own, &["is created.", PROMPT]);
    terminal.press("sto\ttri\tmy\t\r", &["Trigger my-trigger is stopped.", PROMPT]);
    terminal.press("show t\t\r", &["│ my-trigger ┆ stopped", PROMPT]);
    terminal.press("SHOW TRIGERS\r", &["    SHOW TRIGERS\r\n         ^", PROMPT]);
    terminal.press("SELECT value FROM root;\r", &["Watching"]);
    sidecar.wal("root.sg-1").write("root.d", 41..42);
    terminal.press("", &[r#"{"value":41}"#]);
    terminal.press("\x03", &[PROMPT]);
    terminal.press("quit\r", &[]);
    wait_until("it to end", || terminal.child.try_wait().unwrap().is_some_and(|status| status.success()));

    let history = std::fs::read_to_string(sidecar.path("state/afterwrite/history")).unwrap();
    assert!(history.contains("my-trigger") && !history.contains("hunter2"), "{history}");
    let mut terminal = Terminal::open(&sidecar, "sql");
    terminal.press("", &[PROMPT]);
    terminal.press("\x1b[A", &["SELECT value FROM root;"]);
}

#[test]
fn a_replay_shows_a_progress_bar() {
    let receiver = Receiver::answering("503");
    let sidecar = Sidecar::forwarding(&receiver.sink(), "").started();
    sidecar.wal("root.sg-1").write("root.d", 0..10);
    sidecar.wait_for_some("points_retried_total");
    let mut terminal = Terminal::open(&sidecar, "replay all --from 1h");
    terminal.press("", &["█ 100%  0 points"]);
    receiver.answer(|_| "200");
    terminal.press("", &["Points sent again: 10."]);
}
