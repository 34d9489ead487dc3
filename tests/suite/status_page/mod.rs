//! The status page in a real browser, and the route behind it.

pub mod browser;
mod trouble;

use serde_json::{Value, json};

use crate::support::*;
use browser::{Browser, ENTER, TAB};

const MARKUP: &str = "<img src=x onerror=alert(1)><i>&amp;";

#[test]
fn an_operator_watches_stops_starts_and_resends_and_markup_stays_text() {
    let receiver = Receiver::start();
    let source = format!("{}precision = 'ns'", Sidecar::WAL_SOURCE);
    let config = Sidecar::route(&source, &receiver.sink(), "").replace(".all]", &format!(".'`{MARKUP}']"));
    let mut sidecar = Sidecar::new(&config).started();
    let (page, mut wal, device) =
        (Browser::showing(&sidecar), sidecar.wal("root.sg-1"), format!("root.sg.`{MARKUP}`"));
    page.wait_for("#verdict", "All is well");
    assert_eq!(page.texts("article h3"), ["db", &format!("`{MARKUP}"), "out"]);

    for (path, message) in
        [("plant", "begins with root"), ("root.pump-2", "takes backquotes"), ("root.sg", "Watching root.sg")]
    {
        page.enter("#live input", &format!("{path}{ENTER}"));
        page.wait_for("#live .note", message);
    }
    page.click("#trace .primary");
    page.wait_for("#trace .note", "Tracing");
    let time = 1_767_225_600_123_456_789;
    wal.write(&device, time..time + 1);
    page.wait_for("#live td", &device);
    page.wait_for("#live td", "1767225600123456789");
    page.wait_for("#live td", ":00.123");
    page.wait_for("#live .figure", &device);
    page.wait_for("#trace td", "the sink out has acknowledged the point");

    page.tab_to("#triggers button");
    page.press(ENTER);
    assert!(page.confirm().contains("are passed over"));
    page.wait_for("#verdict", "is stopped");
    assert!(page.has_focus("#triggers button"));
    page.press(ENTER);
    page.wait_for("#triggers .state", "started");

    receiver.answer(|_| "400");
    wal.write(&device, 2..3);
    page.wait_for("#problems", "1 dead letter is waiting");
    page.wait_for("#letters summary", "400 Bad Request");
    page.click("#letters summary");
    page.wait_for("#letters pre", &device);
    assert_eq!(page.texts("main img, main i"), [""; 0]);
    receiver.answer(|_| "200");
    page.click("#letters tbody button");
    page.wait_for("#verdict", "All is well");
    assert_eq!(receiver.accepted.times().last(), Some(&2));

    receiver.answer(|_| "503");
    wal.write(&device, 1_767_225_600..1_767_225_601);
    page.wait_for("#problems", "another unit");
    page.wait_for("article", &format!("{device} at 1767225600"));
    page.wait_for("#problems", "The sink out is down");
    page.wait_for("#problems", "503");
    page.wait_for("#sinks .error", "ago): http://127.0.0.1");
    receiver.answer(|_| "200");
    page.wait_for("#sinks .error", "has passed");
    assert!(!sidecar.try_reload(&format!("{config}'{MARKUP}' = 1")));
    page.wait_for("#problems", &format!("{MARKUP}: unknown key"));
    assert_eq!(page.console(), json!([]));
    sidecar.kill();
    page.wait_for("#verdict", "does not answer. It may have stopped");
    page.wait_for("#live .note", "goes on by itself");

    sidecar.configure(&config);
    let file = std::fs::read_to_string(sidecar.path("afterwrite.toml")).unwrap();
    std::fs::write(sidecar.path("afterwrite.toml"), file.replacen("127.0.0.1:0", &sidecar.address, 1))
        .unwrap();
    sidecar.start();
    page.wait_for("#live .note", "Watching");
    wal.write("root.sg.again", 3..4);
    page.wait_for("#live td", "root.sg.again");
}

#[test]
fn a_journal_that_cannot_be_written_shows_until_it_can() {
    let sidecar = Sidecar::forwarding("type = 'stdout'", "[journal]\nmax_size = '1MiB'").started();
    let (page, [journal, away]) =
        (Browser::showing(&sidecar), ["data/journal", "away"].map(|path| sidecar.path(path)));
    std::fs::rename(&journal, &away).unwrap();
    let mut wal = sidecar.wal("root.sg-1");
    wait_until("a new segment", || {
        wal.write("root.d", 0..500);
        sidecar.metric("journal_write_errors_total") > 0.0
    });
    page.wait_for("#problems", "The journal cannot be written");
    std::fs::rename(away, journal).unwrap();
    page.wait_for("#verdict", "All is well");
}

#[test]
fn a_login_shows_only_what_its_privileges_allow() {
    let [admin, hall, reader] = ["admin", "hall", "reader"].map(|name| format!("{name:-<20}"));
    let more = format!(
        "[triggers.ovens]\npath = 'root.hall'\nsinks = ['out']
        [sources.gone]\ntype = 'iotdb_wal'\ndirs = ['nowhere']
        [users.admin]\ntoken = '{admin}'\ngrants.root = ['ALL']
        [users.reader]\ntoken = '{reader}'\ngrants.'root.hall' = ['READ_DATA']
        [users.hall]\ntoken = '{hall}'\ngrants.'root.hall' = ['START_TRIGGER']"
    );
    let mut sidecar = Sidecar::forwarding("type = 'stdout'", &more).started();
    sidecar.wal("root.sg-1").write("root.hall.d", 0..5);
    sidecar.wait_for_metric("points_delivered_total", 10);
    assert_eq!(sidecar.api("status", &[], &Value::Null).0, 401);
    let status = sidecar.api("status", &[("authorization", &format!("Bearer {admin}"))], &Value::Null).1;
    let status: Value = serde_json::from_str(&status).unwrap();
    assert_eq!(["sources", "triggers", "sinks"].map(|kind| &status[kind][0]["points"]), [5, 5, 10]);
    assert!(status["sources"][1]["last_error"].as_str().unwrap().contains("nowhere"));

    let page = Browser::showing(&sidecar);
    page.wait_for("#login", "Log in");
    page.press(&format!("someone{TAB}wrong{ENTER}"));
    page.wait_for("#verdict", "That login is wrong");
    assert!(page.has_focus("[name=secret]"));
    assert_eq!(page.evaluate("document.querySelector('[name=user]').value"), "someone");
    assert_eq!(page.texts("main"), [""; 0]);
    page.enter("[name=user]", "");
    let log_in = |token: &str| {
        page.wait_for("#login", "Log in");
        page.enter("#login [name=secret]", &format!("{token}{ENTER}"));
        page.wait_for("#problems", "The source gone is down");
    };
    log_in(&admin);
    page.click("#live .primary");
    page.wait_for("#live .note", "Watching");
    sidecar.wal("root.sg-2").write("root.secret", 0..1);
    page.wait_for("#live td", "root.secret");

    // The admin's login is revoked.
    sidecar.reload(&Sidecar::route(
        Sidecar::WAL_SOURCE,
        "type = 'stdout'",
        &more.replace(&admin, &format!("{admin}2")),
    ));
    log_in(&hall);
    let whole = page.evaluate("document.documentElement.outerHTML").to_string();
    assert!(!whole.contains("root.secret") && !whole.contains("nowhere"));
    assert_eq!(page.texts("#triggers h3"), ["ovens"]);
    assert_eq!(page.texts("#triggers button, #sources .error, #letters, #live, #trace").concat(), "");

    page.click("#logout");
    log_in(&reader);
    page.wait_for("#triggers + .note", "2 triggers are hidden");
    page.click("#live .primary");
    page.wait_for("#live .note", "Watching root.hall");
}
