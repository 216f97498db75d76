import json
import shutil

import onnx
import pytest
from onnx import helper

from tests.cli.numpy_provider import CopyingProvider
from tests.harness import text_model

ODD_NAME = '</script><img src=x onerror="document.title=1">$data \x1b[2J'


@pytest.fixture(autouse=True)
def _models(command, add_provider):
    add_provider(CopyingProvider)
    graphs = {
        "split": """(float[n, 250] x) => (y) {
            a = Abs(x)  [one] b = Sin(a)  [two] c = Sin(b)  [three] d = Cos(c)  y = Neg(d)
        }""",
        "loop": """(float[3] x, int64 n) => (y) {
            a = Abs(x)
            y = Loop<body = body(int64 i, bool go, float[3] v) => (bool on, float[3] w) {
                on = Identity(go)  w = Sin(v)
            }>(n, , a)
        }""",
        "text": "(string[2] x) => (y) { y = Identity(x) }",
    }
    for name, graph in graphs.items():
        onnx.save(text_model(graph), f"{name}.onnx")


def account(command, line):
    status, out, err = command(f"explain {line} --json")
    assert status == 0, err
    return json.loads(out)


def test_reasons_are_grouped_and_copies_have_their_sizes(command):
    found = account(command, "split.onnx -p copying,simd -d n=4")
    assert [[node["op_type"] for node in part["nodes"]] for part in found["partitions"]] == [
        ["Abs"],
        ["Sin", "Sin", "Cos"],
        ["Neg"],
    ]
    assert all(part["seconds"] > 0 for part in found["partitions"])
    assert [(x["reason"], [node["name"] for node in x["nodes"]]) for x in found["reasons"]] == [
        ("it lacks Sin", ["one", "two"]),
        ("it lacks Cos", ["three"]),
    ]
    assert [(x["value"], x["nbytes"], x["partition"]) for x in found["copies"]] == [
        ("x", 4000, 0),
        ("a", 4000, 0),
        ("d", 4000, 2),
        ("y", 4000, 2),
    ]
    text = command("explain split.onnx -p copying,simd -d n=4").out
    assert "Copying did not take 2 of the nodes that Simd runs: it lacks Sin" in text
    assert "Copies made in one run: 4, totalling 16.0 kB." in text


def test_without_a_run_the_copied_edges_still_show(command):
    assert "its memory is far away" in command("explain split.onnx -p copying --no-run").out


def test_a_body_follows_its_loop_and_has_its_own_time(command):
    *_, loop, body = account(command, "loop.onnx -p simd")["partitions"]
    assert (body["parent"], body["body"]) == (loop["number"], "y/body")
    assert body["seconds"] > 0


def test_a_model_whose_inputs_cannot_be_made_up_is_still_placed(command):
    status, out, err = command("explain text.onnx")
    assert (status, "Identity" in out, "--input" in err) == (0, True, True)


def save_chain(length):
    """Every tenth node is one that the first provider lacks."""
    names = ["x", *(f"v{number}" for number in range(1, length)), "y"]
    model = text_model("(float[8] x) => (y) { y = Neg(x) }")
    del model.graph.node[:]
    model.graph.node.extend(
        helper.make_node("Sin" if n % 10 == 5 else "Neg", [names[n]], [names[n + 1]], f"n{n}_")
        for n in range(length)
    )
    model.graph.node[5].name = ODD_NAME
    onnx.save(model, "chain.onnx")


def test_long_lists_are_shortened_and_names_stay_text(command):
    save_chain(200)
    short, whole = (
        command(f"explain chain.onnx -p copying,cpu --no-fallback {x}").out for x in ("", "--all")
    )
    assert ("n195_" in short, "n195_" in whole) == (False, True)
    assert "and 17 more" in short
    assert "\x1b" not in short + whole


@pytest.mark.browser
def test_the_page_of_6000_nodes_can_be_read_and_searched(command, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    save_chain(6000)
    assert command("explain chain.onnx -p copying,cpu --no-fallback --html page.html").status == 0
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    assert chromium, "this test needs Chromium on the PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page, errors, requests = browser.new_page(), [], []
        page.on("pageerror", errors.append)
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url := (tmp_path / "page.html").as_uri())

        expect(page.locator("#summary")).to_contain_text("6,000 nodes in 1,201 partitions")
        expect(page.locator("#edges path.copied")).to_have_count(1200)
        boxes = page.locator(".row .chip")
        colours = [boxes.nth(n).evaluate("x => getComputedStyle(x).background") for n in range(3)]
        assert colours[0] == colours[2] != colours[1]
        assert page.evaluate("document.documentElement.scrollHeight") < 3000

        page.locator("#reasons summary").click()
        expect(page.locator("#reasons")).to_contain_text(ODD_NAME)
        page.locator("#search").fill("n5995_")
        expect(page.locator("#matches")).to_have_text("1 node in 1 partition")
        expect(page.locator("#details")).to_contain_text("Partition 1199")
        expect(page.locator("#details")).to_contain_text("Copying: it lacks Sin")
        expect(boxes.nth(1199)).to_be_in_viewport()

        assert (page.title(), page.locator("img").count()) == ("chain.onnx: Mortise", 0)
        assert (errors, requests) == ([], [url])
