"""The dashboard in Chromium, served by real nodes."""

import re
import shutil
from contextlib import closing
from urllib.parse import quote

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.api import batch, put_op
from tests.support.dynamodb import N, S, Wire, definition, index
from tests.support.hosts import hosts_of
from tests.support.nginx import nginx
from tests.support.processes import Cluster, wait_until

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="alert(1)">'

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser(missing):
    chromium = shutil.which("chromium") or missing("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def dashboard(browser):
    """Opens a node's page. The test fails if that asks anyone else for anything, or if a script fails."""
    page, faults = browser.new_page(), []

    def open_at(node, path="/ui"):
        def refuse(route):
            faults.append(route.request.url)
            route.abort()

        # A handler runs only while the test is inside Playwright, so the node's own requests must need none.
        page.route(re.compile(f"^(?!{re.escape(node.url)}/)"), refuse)
        page.goto(f"{node.url}{path}")
        return page

    page.on("pageerror", lambda error: faults.append(error))
    # What the page's own policy blocks never becomes a request.
    page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    yield open_at
    page.close()
    assert not faults


@pytest.fixture(scope="module")
def four_nodes(tmp_path_factory, browser):
    """The fourth shares a zone with the first, and has markup for a name."""
    with Cluster(tmp_path_factory.mktemp("dashboard"), flags=["--allow-anonymous"]) as running:
        running.new_node(name=MARKUP).start()
        running.wait_settled()
        yield running


def locate(page, key):
    page.get_by_label("Locate a key").fill(key)
    page.get_by_role("button", name="Locate", exact=True).click()


def row_of(page, name):
    return page.get_by_role("row").filter(has=page.get_by_role("rowheader", name=name, exact=True))


def test_the_totals_count_commits(dashboard, four_nodes):
    page = dashboard(four_nodes[0])
    for node in four_nodes[:2]:
        node.http.post("/v1/transaction", json={"ops": [{"op": "delete", "key": "none"}]}).raise_for_status()
    expect(page.locator("#totals")).to_contain_text("Commits2Conflicts0Oldest transaction")


def test_a_table_shows_with_its_index_and_its_items_as_text(dashboard, four_nodes):
    with closing(Wire(four_nodes[0].url)) as wire:
        wire.CreateTable(**definition("notes", ("pk", "sk"), GlobalSecondaryIndexes=[index("by_tag", "tag")]))
        for number in range(21):
            item = {"pk": S(MARKUP), "sk": S(f"{number:02}"), "exact": N(10**30 + 1)}
            wire.PutItem(TableName="notes", Item=item)
    page = dashboard(four_nodes[0])
    expect(row_of(page, "notes")).to_contain_text(re.compile("pk, sk21.*by_tag"))
    page.get_by_role("button", name="notes").click()
    expect(page.locator("#items li")).to_have_count(20)
    page.get_by_role("button", name="More items").click()
    expect(page.locator("#items li")).to_contain_text([str(10**30 + 1)])
    expect(page.locator("#items")).to_contain_text("<img src=x")
    expect(page.get_by_role("button", name="More items")).to_be_disabled()


def test_a_snapshot_shows_until_it_is_deleted(dashboard, four_nodes):
    four_nodes[0].admin("snapshot", name="monday").raise_for_status()
    page = dashboard(four_nodes[0])
    expect(row_of(page, "monday")).to_contain_text(re.compile("KiByes"))
    four_nodes[0].admin("drop-snapshot", name="monday").raise_for_status()
    expect(page.locator("#snapshots-card")).to_be_hidden()


def test_every_node_is_in_the_table_and_on_the_ring(dashboard, four_nodes):
    page = dashboard(four_nodes[0])
    expect(page.locator("#verdict")).to_have_text("healthy")
    expect(page.locator("#bands [data-node]")).to_have_count(4)
    for member in four_nodes[0].status()["members"]:
        expect(row_of(page, member["name"])).to_contain_text(member["address"])
        expect(row_of(page, member["name"])).to_contain_text(f"{member['share']:.1%}")
    row_of(page, "n2").hover()
    expect(page.locator("#bands [data-node]:not(.faded)")).to_have_text(["n2, zone b"])


def test_members_are_grouped_by_their_host(dashboard, tmp_path):
    with hosts_of(tmp_path, 2, 2) as (first, _):
        rows = dashboard(first).locator("#nodes tr > :first-child")
        expect(rows).to_have_text(
            ["Host h1: 2 of 2 members up", "h1-1", "h1-2", "Host h2: 2 of 2 members up", "h2-1", "h2-2"]
        )


def test_a_key_is_located_with_the_walk_to_its_owners(dashboard, four_nodes):
    page, tokens = dashboard(four_nodes[0]), four_nodes[0].http.get("/v1/ring").json()["tokens"]
    passed_over = 0
    for key in ["a/../b?c#d", "50% é", *(f"key-{number}" for number in range(40))]:
        located = four_nodes[0].http.get(f"/v1/locate/{quote(key, safe='')}").json()
        owners = [owner["name"] for owner in located["owners"]]
        clockwise = sorted(tokens, key=lambda entry: (entry["token"] - located["token"]) % 2**64)
        met = list(dict.fromkeys(entry["node"] for entry in clockwise))
        walk = met[: met.index(owners[-1]) + 1]
        locate(page, key)
        expect(page.locator("#located .token")).to_have_text(str(located["token"]))
        expect(page.locator(".walk b")).to_have_text(walk)
        expect(page.locator(".walk .owner b")).to_have_text(owners)
        passed_over += walk != owners
        if passed_over > 2:
            break
    assert passed_over


@pytest.mark.parametrize(
    ("key", "reason"), [("..", "cannot be"), ("k" * 1025, "1 to 1024")], ids=["dots", "long"]
)
def test_a_bad_key_gets_the_reason(dashboard, four_nodes, key, reason):
    page = dashboard(four_nodes[0])
    locate(page, key)
    expect(page.locator("#located")).to_contain_text(reason)


def test_markup_in_a_key_or_a_name_stays_text(dashboard, four_nodes):
    page, key = dashboard(four_nodes[3]), f'{MARKUP}</code>"token": 1'
    hot = page.locator("#hot-keys button")

    def heated():
        four_nodes[0].http.post(
            "/v1/batch", json={"ops": [{"op": "get", "key": key}] * 100}
        ).raise_for_status()
        return hot.count()

    wait_until(heated, what="a hot key")
    expect(hot).to_have_text([key])
    hot.click()
    expect(page.locator("#located .key")).to_have_text(key)
    expect(row_of(page, MARKUP)).to_be_visible()
    expect(page.locator("#identity")).to_contain_text(f"seen from {MARKUP}")
    expect(page.locator("img")).to_have_count(1)  # The logo.


def test_a_running_move_shows_its_progress(dashboard, four_nodes):
    """A real move of so little data ends between two polls, so the answer is edited on its way."""
    page, status = dashboard(four_nodes[0]), four_nodes[0].status()
    expect(page.locator("#verdict")).to_have_text("healthy")
    status["members"][-1]["state"] = "leaving"
    status["move"] = {
        "bytes_done": 1 << 30,
        "bytes_total": 4 << 30,
        "bytes_per_s": 16 << 20,
        "eta_s": 192,
        "last_error": MARKUP,
    }
    page.route("**/v1/status", lambda route: route.fulfill(json=status))
    for text in ("n3 leaving", "1.0 GiB of 4.0 GiB", "16.0 MiB/s", "3 min left", MARKUP):
        expect(page.locator("#move")).to_contain_text(text)
    expect(page.get_by_role("progressbar")).to_have_js_property("position", 0.25)
    page.unroute("**/v1/status")
    expect(page.locator("#move")).to_be_hidden()


def test_a_killed_node_turns_down(dashboard, tmp_path):
    with Cluster(tmp_path) as nodes:
        page = dashboard(nodes[0])
        expect(row_of(page, "n2").locator(".health")).to_have_text("up")
        nodes[1].kill()
        expect(row_of(page, "n2").locator(".health")).to_have_text("down")
        expect(page.locator("#verdict")).to_have_text("1 node down")
        expect(page.locator("#bands .faded")).to_have_text(["n2, zone b"])
        nodes[0].kill()
        expect(page.locator("#verdict")).to_have_text("out of date")
        expect(page.get_by_role("alert")).to_contain_text(f"No answer from {nodes[0].address}")


def test_a_guarded_cluster_asks_for_a_token(dashboard, tmp_path):
    tokens = tmp_path / "tokens.toml"
    tokens.write_text('[[token]]\nvalue = "reader"\nrole = "read"\n')
    with Cluster(tmp_path, 1, ["--tokens-file", tokens], headers={"Authorization": "Bearer reader"}) as nodes:
        page = dashboard(nodes[0])
        for token, prompt in (("wrong", "needs a token"), ("reader", "refused that token")):
            expect(page.locator("#sign-in")).to_contain_text(prompt)
            expect(page.locator("main")).to_be_hidden()
            page.get_by_label("Token").fill(token)
            page.get_by_role("button", name="Sign in").click()
        expect(row_of(page, "n1")).to_be_visible()
        assert "reader" not in page.url + page.content()


def test_an_event_source_follows_a_stream_through_a_restart_and_unknown_counts_show_so(dashboard, tmp_path):
    with Cluster(tmp_path) as nodes:
        page = dashboard(nodes[0])
        page.evaluate("""() => {
            window.seen = [];
            const source = new EventSource("/v1/watch?prefix=flag/");
            for (const kind of ["ready", "put"]) {
                source.addEventListener(kind, (event) => seen.push(JSON.parse(event.data).key ?? kind));
            }
        }""")
        wait_until(lambda: "ready" in page.evaluate("seen"))
        nodes[0].kill()
        nodes[1].http.put("/v1/kv/flag/missed").raise_for_status()
        nodes[0].start()
        wait_until(lambda: "flag/missed" in page.evaluate("seen"))
        nodes[2].kill()
        expect(page.locator('tr[data-node="n3"] td').nth(5)).to_have_text("?")
        expect(page.locator("#notices")).to_contain_text("n3 is down")


def test_the_key_browser_shows_edits_and_follows_keys_as_text(dashboard, four_nodes):
    http, key = four_nodes[1].http, f"browse/{MARKUP}"
    path = f"/v1/kv/{quote(key, safe='')}"
    deadline = (
        http.put(f"{path}?ttl=900", content=f"</textarea>{MARKUP}") and http.get(path).headers["KV-Expires"]
    )
    page = dashboard(four_nodes[0])
    dialogs = []
    page.on("dialog", lambda dialog: (dialogs.append(dialog.type), dialog.accept()))
    page.get_by_label("Browse by prefix").fill("browse/")
    page.get_by_role("button", name="List").click()
    page.locator("#keys").get_by_role("button", name=key).click()
    value, message = page.get_by_label("Value"), page.locator("#key-message")
    expect(value).to_have_value(f"</textarea>{MARKUP}")
    expect(page.locator("#opened")).to_contain_text(f"expires {deadline}")
    expect(page.locator("#opened-facts")).to_contain_text("n2")

    http.put(f"{path}?ttl=keep", content="from elsewhere")
    expect(value).to_have_value("from elsewhere")
    value.fill("mine")
    http.put(f"{path}?ttl=keep", content="theirs")
    expect(message).to_contain_text("has changed")
    page.get_by_role("button", name="Save").click()
    expect(message).to_contain_text("Nothing was changed")
    page.locator("#keys").get_by_role("button", name=key).click()
    expect(value).to_have_value("theirs")
    value.fill("é\nmine")
    page.get_by_role("button", name="Save").click()
    wait_until(lambda: http.get(path).text == "é\nmine")
    assert http.get(path).headers["KV-Expires"] == deadline

    http.put(path, content=MARKUP, headers={"KV-Context": "none"})
    expect(page.locator("#versions pre")).to_have_text(["é\nmine", MARKUP])
    page.get_by_role("button", name="Delete").click()
    expect(page.locator("#keys")).to_have_text("No key here.")
    assert dialogs == ["confirm"] and not page.locator("main img").count()


def test_the_editor_follows_a_change_that_comes_while_the_key_is_being_opened(dashboard, four_nodes):
    http, page, held_up = four_nodes[1].http, dashboard(four_nodes[0]), []
    http.put("/v1/kv/opening/first", content="old")
    page.get_by_label("Browse by prefix").fill("opening/")
    page.get_by_role("button", name="List").click()
    expect(page.locator("#keys-live")).to_have_text("live")
    page.route("**/v1/locate**", lambda route: route.continue_() if held_up else held_up.append(route))
    with page.expect_response("**/v1/batch**"):
        page.locator("#keys").get_by_role("button", name="first").click()
    http.put("/v1/kv/opening/first", content="new")
    http.put("/v1/kv/opening/second")
    expect(page.locator("#keys")).to_contain_text("second")
    page.wait_for_timeout(1000)  # For the page to act on both events.
    held_up[0].continue_()
    expect(page.get_by_label("Value")).to_have_value("new")


def test_keys_are_listed_by_folder_and_by_page(dashboard, four_nodes):
    plain = [f"tree/k{number:02}" for number in range(60)]
    deep = [f"tree/big/{number}" for number in range(200)]
    batch(four_nodes[0].http, *map(put_op, [*deep, "tree/big0", "tree/c/d/e", *plain]))
    page = dashboard(four_nodes[0], "/ui#prefix=tree/")
    rows = page.locator("#keys button")
    expect(rows).to_have_text(["tree/big/", "tree/big0", "tree/c/", *plain[:47]])
    page.get_by_role("button", name="Next").click()
    expect(rows).to_have_text(plain[47:])
    page.get_by_role("button", name="Back").click()
    page.get_by_role("button", name="tree/c/").click()
    expect(rows).to_have_text(["tree/c/d/"])
    page.go_back()
    expect(rows).to_have_count(50)
    page.get_by_role("button", name="All keys").click()
    expect(rows.filter(has_text="tree")).to_have_text(["tree/"])


def test_an_open_key_has_an_address(dashboard, four_nodes):
    key = "linked/a b+c&d=é#%2F"
    batch(four_nodes[0].http, {"op": "put", "key": key, "text": "found"})
    page = dashboard(four_nodes[0], "/ui#prefix=linked/")
    page.get_by_role("button", name=key).click()
    expect(page.get_by_label("Value")).to_have_value("found")
    page.reload()
    expect(page.get_by_label("Value")).to_have_value("found")
    expect(page.locator("#opened-key")).to_have_text(key)


def test_broken_json_is_saved_only_after_a_warning(dashboard, four_nodes):
    http, path = four_nodes[0].http, "/v1/kv/settings"
    http.put(path, json=[]).raise_for_status()
    page = dashboard(four_nodes[0], "/ui#key=settings")
    expect(page.get_by_label("Value")).to_have_value("[]")
    page.get_by_label("Value").fill("[1,]")
    page.get_by_role("button", name="Save").click()  # A dialog that nobody handles is dismissed.
    expect(page.locator("#key-message")).to_contain_text("not valid JSON")
    assert http.get(path).text == "[]"
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Save").click()
    wait_until(lambda: http.get(path).text == "[1,]")


def test_the_dashboard_works_where_a_proxy_mounts_it(browser, four_nodes, missing, tmp_path):
    shutil.which("nginx") or missing("needs nginx")
    with nginx(tmp_path, [node.address for node in four_nodes[:3]], "/store") as http:
        page = browser.new_page(ignore_https_errors=True)
        for ending in ("ui", "ui/", ""):
            page.goto(f"{http.base_url}{ending}")
            page.get_by_label("Browse by prefix").fill(f"../../../{ending}k")
            page.get_by_role("button", name="Open as key").click()
            page.get_by_label("Value").fill("v")
            page.get_by_role("button", name="Save").click()
            expect(page.locator("#key-message")).to_have_text("Saved.")
        page.close()
