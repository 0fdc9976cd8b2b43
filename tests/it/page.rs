//! The page of a plan, in headless Chromium.

use std::fs;
use std::process::Command;

use hetr::nn::Linear;
use hetr::{Devices, Graph, Transformer};
use serde_json::{Value, json};

use crate::common::*;

const HOSTILE: &str = "</script><img src=x onerror=alert(1)><!--";

/// Does what a reader would, and leaves what it saw in the title.
const READER: &str = r##"<script>
const all = (selector) => [...document.querySelectorAll(selector)];
const click = (element) => element.dispatchEvent(new Event("click"));
const boxes = () => all("#graph g[data-path]").length;
const passes = all("#passes button").map((element) => (click(element), boxes()));
click(all("#passes button")[2]);
const folded = boxes();
while (all("#graph g[data-path][tabindex]").length) click(all("#graph g[data-path][tabindex]")[0]);
// On a busy machine the measured call dwarfs the predicted one, whose memory is drawn.
(view = [0, plan.predicted.time]), drawCharts();
const isDrawn = (element) => element.getContext("2d").getImageData(200, 0, element.width - 200, element.height - 20).data.some(Boolean);
document.title = JSON.stringify({
  passes: passes.filter(Boolean).length,
  unfolds: boxes() > folded,
  colours: new Set(all("#graph rect[fill-opacity]").map((element) => element.getAttribute("fill"))).size,
  transfers: all("#graph text").some((element) => element.textContent.includes("⇄")),
  charts: all("canvas").filter(isDrawn).length,
  lanes: lanes.length,
  images: all("img").length,
  named: all("#graph title").some((element) => element.textContent.includes("onerror=alert(1)")),
});
</script>"##;

#[test]
#[ignore = "needs Chromium"]
fn the_page_shows_each_pass_and_keeps_names_as_text() {
    let (g, folder) = (Graph::new(), tempfile::tempdir().unwrap());
    let [page, trace, profile] =
        ["plan.html", "trace.json", "profile"].map(|name| folder.path().join(name));
    let (batch, width) = (g.axis("batch", 4), g.axis("width", 8));
    let x = g.input::<f32>("x", [batch, width]);
    let layer =
        |x, name: &str| g.scope(name, || Linear::new("linear", width, width).apply(x).tanh());
    let y = ["a", "b", "c", "d", "e", "f", HOSTILE].into_iter().fold(x, layer);
    let settings =
        Transformer::builder().devices(Devices::cpu(0..2)).micro_batches(1).trace(&trace);
    let hetr = settings.split("pipeline".parse().unwrap()).build().unwrap();
    let computation = hetr.computation([y]).unwrap();
    computation.run([x.feed(&counting(&[4, 8]))]).unwrap();
    let html = computation.plan().unwrap().predict().unwrap().to_html(Some(&trace)).unwrap();
    fs::write(&page, html + READER).unwrap();

    let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
        --disable-component-update --disable-sync --window-size=1400,900 --dump-dom";
    let mut browser = Command::new("timeout");
    browser.args(["100", "chromium"]).args(flags.split_whitespace());
    browser.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
    let output =
        browser.arg(format!("--user-data-dir={}", profile.display())).arg(&page).output().unwrap();
    let dom = String::from_utf8_lossy(&output.stdout);
    let title = dom.split("title>").nth(1).unwrap_or_else(|| panic!("{output:?}"));
    let seen: Value = serde_json::from_str(title.trim_end_matches("</")).expect(title);
    let expected = json!({
        "passes": 5, "unfolds": true, "colours": 2, "transfers": true, "charts": 2, "lanes": 4, "images": 0, "named": true,
    });
    assert_eq!(seen, expected);
}
