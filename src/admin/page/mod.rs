//! Serves the status page. Its files hold no data, and so need no login.

use axum::Router;
use axum::routing::get;
use hyper::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};

const SCRIPT: &str = "text/javascript; charset=utf-8";
/// The page's files, each with its URL path, its content type and its text.
const FILES: [(&str, &str, &str); 10] = [
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/page/style.css", "text/css; charset=utf-8", include_str!("style.css")),
    ("/page/api.js", SCRIPT, include_str!("api.js")),
    ("/page/attention.js", SCRIPT, include_str!("attention.js")),
    ("/page/plot.js", SCRIPT, include_str!("plot.js")),
    ("/page/flow.js", SCRIPT, include_str!("flow.js")),
    ("/page/letters.js", SCRIPT, include_str!("letters.js")),
    ("/page/live.js", SCRIPT, include_str!("live.js")),
    ("/page/main.js", SCRIPT, include_str!("main.js")),
    ("/page/view.js", SCRIPT, include_str!("view.js")),
];
/// The content security policy, which lets the page load only its own files.
const POLICY: &str = "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; \
                      frame-ancestors 'none'; require-trusted-types-for 'script'";

pub(super) fn routes() -> Router {
    let mut router = Router::new();
    for (path, content_type, text) in FILES {
        let headers = [
            (CONTENT_TYPE, content_type),
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (CACHE_CONTROL, "no-cache"),
        ];
        router = router.route(path, get((headers, text)));
    }
    router
}
