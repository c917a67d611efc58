"""An operator's tasks in the console, in a real browser."""

import json
import re
import signal

import httpx
import pytest
from playwright.sync_api import expect

from bench.harness.seeding import Scale, rule_name, seed
from tests.integration.conflicts.test_conflicts import clash, values
from tests.integration.harness.browser import PHONE, Console, open_browser
from tests.integration.harness.world import SHIP, SHORE, eventually

MARKUP = "<img src=x onerror=alert(1)>"
LISTS = ("/nodes", "/where", "/conflicts", "/rejections", "/rules", "/alerts", "/audit")


@pytest.fixture(scope="module")
def browser():
    with open_browser() as browser:
        yield browser


@pytest.fixture
def sign_in(browser):
    """A function that opens a signed-in `Console`. Afterwards the fixture asserts that no tab had a fault."""
    tabs = []

    def sign_in(world, token=None, **options):
        url = json.loads(world.hawser("console", "--json", env=token and {"HAWSER_TOKEN": token}))["url"]
        tabs.append(Console(browser, url, **options))
        return tabs[-1]

    yield sign_in
    for tab in tabs:
        tab.page.close()
    assert [fault for tab in tabs for fault in tab.faults] == []


def test_an_operator_finds_why_a_row_has_not_arrived_and_resends_it(world, sign_in):
    table, rule = "CREATE TABLE x_t (id VARCHAR(40) PRIMARY KEY, n INT{})", world.named("x_t")
    world.load(
        table.format(""), "INSERT INTO x_t VALUES ('old', 1)", table.format(", CONSTRAINT x_small CHECK (n < 9)")
    )
    console = sign_in(world)
    assert "code" not in console.page.url
    world.write("INSERT INTO x_t VALUES (%s, 99), ('fine', 1)", [MARKUP])
    eventually(lambda: world.alerts("rejections", "x_t"))
    console.open(f"/alerts?rule={rule}")
    console.sees("Changes rejected", "it fails a check constraint", "Fix the cause, then resend the rows.")
    console.follow("Open the rejections")
    console.follow(MARKUP)
    console.sees("Where is my row?", "Rejected", world.named("x_small"))
    expect(console.page.get_by_label("Key")).to_have_value(MARKUP)
    expect(console.main.locator("img")).to_have_count(0)

    address = console.main.get_by_role("link", name="Temporal").get_attribute("href")
    described = httpx.get(address.replace("/namespaces/", "/api/v1/namespaces/"), trust_env=False, timeout=60).json()
    assert described["workflowExecutionInfo"]["status"] == "WORKFLOW_EXECUTION_STATUS_RUNNING"

    world.sql(SHORE, "ALTER TABLE x_t DROP CHECK x_small")
    console.press_and_confirm("Resend")
    console.sees_status("on their way")
    eventually(lambda: world.count() == 3)
    console.open(f"/rejections?rule={rule}")
    console.sees("No rejected change waits.")

    with world.paused():
        world.write("INSERT INTO x_t VALUES ('late', 1)")
        console.open("/where")
        console.page.get_by_label("Rule").fill(rule)
        console.page.get_by_label("Key").fill("late")
        console.page.keyboard.press("Enter")
        console.sees("A change may still be on board", "To be sent", "transfer is paused")
        console.follow(SHIP)
        flow = console.row(rule).filter(has_text="Details")
        expect(flow).to_contain_text("Cannot be predicted: the rule is paused.")
        flow.get_by_text("Details").click()
        expect(flow.get_by_text("Consumer offset")).to_be_visible()
        expect(console.row(rule).get_by_role("progressbar")).to_have_count(2)
        expect(console.main.get_by_role("img", name="Backlog").locator("path.up")).to_have_attribute(
            "d", re.compile("L")
        )
    expect(flow).to_contain_text("active")
    expect(flow.get_by_text("Consumer offset")).to_be_visible()
    console.open(f"/where?rule={rule}&key=late")
    console.sees("Applied")


def test_conflicts_are_decided_by_keyboard_by_column_and_in_bulk(world, sign_in):
    first, second, third, *_ = clash(world, range(5))
    world.sql(SHIP, "UPDATE x_t SET v = '<b>bold</b>' WHERE id = %s", [first["key"]])
    world.wait()
    rule, console = world.named("x_t"), sign_in(world, world.add_user("x_duty", "arbiter"))
    console.open(f"/where?rule={rule}&key={first['key']}")
    console.sees("Conflict awaits a verdict", "Command created")
    console.open(f"/conflicts?rule={rule}")
    console.tab_to(f"Conflict {first['id']}")
    expect(console.row("v ≠").get_by_role("cell")).to_have_text(["<b>bold</b>", "shore", "A", "choose a side"])
    expect(console.row("v ≠")).to_contain_text("changed on both")
    console.tab_to("Take the ship's row")
    console.page.keyboard.type("The crew was there.\n")
    console.sees("Confirmed", "The crew was there.")

    console.open(f"/conflicts/{second['id']}")
    console.row("v ≠").get_by_label("shore").check()
    console.main.get_by_role("button", name="Take the chosen values").click()
    console.sees_status("each marked line")
    console.main.get_by_role("button", name="Take the merge").click()
    console.sees_status("where both ends changed")
    console.row("at ≠").get_by_role("radio").first.check()
    console.press_and_confirm("Take the merge", reason="Both.")
    console.sees("Confirmed")

    console.open(f"/conflicts?rule={rule}")
    console.page.get_by_label("Tick all").check()
    world.sql(SHIP, "UPDATE x_t SET v = 'newer' WHERE id = %s", [third["key"]])
    world.wait()
    console.press_and_confirm("Take the shore's row", reason="The office knows.")
    console.sees_status("Conflicts decided: 2.")
    console.sees_status("its evidence has changed")
    world.wait()
    assert sorted(values(world)[0].split(",")) == ["<b>bold</b>", "newer", "shore", "shore", "shore"]
    assert world.sql(SHORE, "SELECT v, YEAR(at) FROM x_t WHERE id = %s", [second["key"]]) == [("shore", 2021)]
    console.open(f"/where?rule={rule}&key={first['key']}")
    console.sees("Conflict recorded")
    console.open(f"/audit?rule={rule}&action=conflict")
    expect(console.row(world.named("x_duty"))).to_have_count(4)

    with world.offline():
        for site in (SHIP, SHORE):
            world.sql(site, "INSERT INTO x_t (id, v) VALUES (70, %s)", [site])
    world.wait()
    console.open(f"/conflicts/{world.conflicts('--key', 70)[0]['id']}")
    console.press_and_confirm("Keep both records", reason="Two jobs.")
    console.sees("Confirmed", "New key of the ship's record")
    assert world.sql(SHORE, "SELECT id, v FROM x_t WHERE id >= 70") == [(70, SHORE), (2000, SHIP)]

    viewer = sign_in(world, world.add_user("x_guest", "viewer"))
    viewer.open(f"/conflicts/{third['id']}")
    viewer.sees("Awaits a person", "Only an arbiter may see the rows.")


def test_a_rule_is_compared_approved_published_and_rolled_back(world, sign_in):
    world.sync("CREATE TABLE x_t (id INT PRIMARY KEY, n INT)", columns=["id"])
    world.hawser("rules", "apply", world.rule_file(world.rule(priority="high")))
    viewer, console = sign_in(world, world.add_user("x_guest", "viewer")), sign_in(world)
    for tab in (viewer, console):
        tab.open(f"/rules?after={world.prefix}")
        tab.follow(world.named("x_t"))
        tab.sees("draft", "+ column n", "~ priority: normal -> high")
    expect(viewer.main.get_by_role("button", name="Approve")).to_be_disabled()
    console.press_and_confirm("Approve")
    console.sees("approved")
    with world.offline():
        console.press_and_confirm("Publish")
        console.sees("0 of 1 nodes run the published version.")
        expect(console.row(SHIP)).to_contain_text("Has not answered")
    console.sees("1 of 1 nodes")
    assert world.flow()["version"] == 2
    console.press_and_confirm("Roll back to this")
    eventually(lambda: world.flow()["version"] == 1)
    assert [action for _, action in world.audit()[-3:]] == ["rule.approve", "rule.publish", "rule.rollback"]

    world.create("CREATE TABLE x_job (id INT PRIMARY KEY, t INT, FOREIGN KEY (t) REFERENCES x_t (id))")
    down = {"direction": "down", "filter": {"id": {"gt": 0}}}
    file = world.rule_file(world.rule(name="x_renamed", **down), world.rule("x_job", **down))
    proposal = world.json("rules", "apply", file, "--prune")["proposal"]
    console.open(f"/rules/{world.named('x_job')}")
    console.sees("arrives with the id alone")
    console.main.get_by_role("button", name="Approve").click()
    expect(console.dialog).to_contain_text("direction: down")
    console.open("/rules")
    card = console.main.locator(".card").filter(has=console.page.get_by_text(f"Proposal {proposal}", exact=True))
    card.get_by_text("What it changes").click()
    expect(card).to_contain_text(world.named("It retires these rules: x_t"))
    console.page.set_viewport_size(PHONE)
    card.get_by_role("button", name="Publish all").click()
    expect(console.dialog.get_by_text("arrives with the id alone")).to_be_in_viewport()
    console.dialog.get_by_role("button", name="Publish all").click()
    eventually(lambda: world.json("rules", "review", proposal)["state"] == "published")


def test_a_fleet_shows_its_problems_first_and_updates_by_itself_in_both_languages(office_world, office, sign_in):
    console = sign_in(office_world)
    for address, hint in zip(
        LISTS, ("nodes add", "eight places", "both ends", "too long", "rules draft", "by itself", "admin"), strict=True
    ):
        console.open(address)
        console.sees(hint)

    seed(office, Scale(nodes=70, rules=3, closed_conflicts=2, results=4000))
    console.open("/")
    office.sql("INSERT INTO alerts (kind, node, message) VALUES ('disk_quota_hard', 'ship-0070', $1)", MARKUP)
    expect(console.main.get_by_role("row").nth(1)).to_contain_text(
        re.compile(f"ship-0070.*{re.escape(MARKUP)}.*Make room")
    )
    console.follow("Next page")
    expect(console.row("ship-")).to_have_count(20)
    console.page.get_by_label("Name or attribute").fill("南海")
    console.page.get_by_label("Show").select_option("offline")
    expect(console.row("ship-")).to_have_text([re.compile("ship-0023.*Silent ship.*hawser-ship status")])

    phone = sign_in(office_world, locale="zh-CN", viewport=PHONE)
    phone.open("/nodes?search=0023")
    phone.sees("船舶失联", "最后心跳：", "请检查链路")
    phone.open("/where")
    phone.sees(
        "待发送", "已接收待处理", "已生成下行命令", "已应用", "已记录冲突", "冲突待裁决", "已拒绝", "审批后不再投递"
    )
    phone.open("/nodes/ship-0023")
    phone.sees("离线：最后心跳在 3 天前。", "无法可靠预测：船舶离线。", "队列消费位点")
    row = f"/where?rule={rule_name(2)}&key=ship-0001,1"
    for address in (*LISTS, "/nodes/ship-0023", "/conflicts/3", f"/rules/{rule_name(1)}", row):
        phone.open(address)
        expect(phone.main.get_by_role("alert")).to_have_count(0)
        assert phone.page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"], address
    phone.page.get_by_role("button", name="English").click()
    phone.sees("Where is my row?")

    office.process.stop(signal.SIGKILL)
    console.sees("What you see is out of date.", "ship-0023")


def test_a_person_signs_in_with_a_token_and_is_signed_out_once_it_is_revoked(office_world, office, browser):
    token, console = office_world.add_user("duty", "viewer"), Console(browser, f"{office.url}/console/#/alerts")
    console.page.keyboard.type("wrong\n")
    console.sees("That token or link is wrong")
    console.page.get_by_label("Token").fill(token)
    console.page.keyboard.press("Enter")
    console.sees("No alerts.")
    assert console.page.evaluate("[document.cookie, localStorage.length, sessionStorage.length]") == ["", 0, 0]
    office_world.hawser("users", "revoke", "duty")
    console.sees("Paste your token")
    console.page.close()
    assert console.faults == []
