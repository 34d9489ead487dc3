//! Headless Chromium, by WebDriver.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;

pub const TAB: &str = "\u{e004}";
pub const ENTER: &str = "\u{e007}";

pub struct Browser {
    session: String,
    _driver: Process,
}

impl Browser {
    pub fn showing(sidecar: &Sidecar) -> Self {
        let port = free_port();
        let driver = Process::start(Command::new("chromedriver").arg(format!("--port={port}")));
        let session = format!("http://127.0.0.1:{port}/session");
        wait_until("chromedriver", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
        // The browser may run as root, and must reach nothing but loopback.
        let options = [
            "--headless",
            "--no-sandbox",
            "--disable-dev-shm-usage",
            "--no-proxy-server",
            "--window-size=1280,1400",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ];
        let wishes =
            json!({ "goog:chromeOptions": { "args": options }, "goog:loggingPrefs": { "browser": "ALL" } });
        let mut browser = Self { session, _driver: driver };
        let made = browser.post("", json!({ "capabilities": { "alwaysMatch": wishes } }));
        browser.session += &format!("/{}", made["sessionId"].as_str().unwrap());
        browser.post("/url", json!({ "url": format!("http://{}/", sidecar.address) }));
        browser
    }

    #[track_caller]
    fn post(&self, route: &str, body: Value) -> Value {
        let request = http_client().post(format!("{}{route}", self.session)).content_type("application/json");
        let mut reply = request.send(body.to_string()).unwrap();
        let mut answer: Value = serde_json::from_reader(reply.body_mut().as_reader()).unwrap();
        assert_eq!(reply.status(), 200, "{body}: {answer}");
        answer["value"].take()
    }

    /// Returns the visible text of each element that the selector matches.
    pub fn texts(&self, selector: &str) -> Vec<String> {
        let script = "return [...document.querySelectorAll(arguments[0])].filter(one => one.checkVisibility()).map(one => one.innerText)";
        serde_json::from_value(self.post("/execute/sync", json!({ "script": script, "args": [selector] })))
            .unwrap()
    }

    /// Returns the value of an expression in the page.
    #[track_caller]
    pub fn evaluate(&self, expression: &str) -> Value {
        self.post("/execute/sync", json!({ "script": format!("return {expression}"), "args": [] }))
    }

    /// Gives the page a screen of this width, and a light or a dark scheme.
    pub fn emulate(&self, width: u32, scheme: &str) {
        let screen = json!({ "width": width, "height": 844, "deviceScaleFactor": 1, "mobile": false });
        let media = json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] });
        for (command, params) in [("setDeviceMetricsOverride", screen), ("setEmulatedMedia", media)] {
            self.post(
                "/goog/cdp/execute",
                json!({ "cmd": format!("Emulation.{command}"), "params": params }),
            );
        }
    }

    /// Types wherever the focus is.
    pub fn press(&self, keys: &str) {
        let strokes = keys
            .chars()
            .flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": key })));
        let keyboard = json!({ "type": "key", "id": "keyboard", "actions": Vec::from_iter(strokes) });
        self.post("/actions", json!({ "actions": [keyboard] }));
    }

    pub fn has_focus(&self, selector: &str) -> bool {
        self.evaluate(&format!("document.activeElement.matches({selector:?})")) == true
    }

    /// Presses Tab until an element has the focus.
    #[track_caller]
    pub fn tab_to(&self, selector: &str) {
        let is_reached = (0..200).any(|_| {
            self.press(TAB);
            self.has_focus(selector)
        });
        assert!(is_reached, "the keyboard does not reach {selector}");
    }

    /// Agrees to the page's question, and returns it.
    pub fn confirm(&self) -> String {
        let mut reply = http_client().get(format!("{}/alert/text", self.session)).call().unwrap();
        let question = reply.body_mut().read_to_string().unwrap();
        self.post("/alert/accept", json!({}));
        question
    }

    pub fn reload(&self) {
        self.post("/refresh", json!({}));
    }

    #[track_caller]
    pub fn wait_for(&self, selector: &str, text: &str) {
        let shows = |one: &String| one.to_lowercase().contains(&text.to_lowercase());
        wait_until(&format!("{selector} to show {text}"), || self.texts(selector).iter().any(shows));
    }

    #[track_caller]
    fn act(&self, selector: &str, action: &str, body: Value) {
        let found = self.post("/element", json!({ "using": "css selector", "value": selector }));
        let id = found.as_object().unwrap().values().next().unwrap().as_str().unwrap();
        self.post(&format!("/element/{id}/{action}"), body);
    }

    #[track_caller]
    pub fn click(&self, selector: &str) {
        self.act(selector, "click", json!({}));
    }

    #[track_caller]
    pub fn enter(&self, selector: &str, text: &str) {
        self.act(selector, "clear", json!({}));
        self.act(selector, "value", json!({ "text": text }));
    }

    /// Failed loads, uncaught errors and breaches of the page's policy.
    pub fn console(&self) -> Value {
        self.post("/se/log", json!({ "type": "browser" }))
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = http_client().delete(&self.session).call();
    }
}
