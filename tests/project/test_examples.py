import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from examples.shopping_cart import Cart, merge
from kvstore import Client

EXAMPLES = Path(__file__).parents[2] / "examples"


def lines_printed_by(script, node):
    done = subprocess.run([sys.executable, EXAMPLES / script, node.url], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_sessions_end_by_log_out_and_by_expiry(cluster):
    printed = lines_printed_by("session_store.py", cluster[0])
    assert printed == ["logged in: ada", "logged out: None", "expired: None"]


def test_atomic_operations_keep_a_shop_right(cluster):
    assert lines_printed_by("coordination.py", cluster[0]) == [
        "sold: 10",
        "charged: 1",
        "let through: 20",
        "after the log-out: None",
        "leaders, one at a time: 3 True",
    ]


def test_a_copy_of_feature_flags_follows_writes_deletes_and_expiry(cluster):
    printed = lines_printed_by("feature_flags.py", cluster[0])
    assert printed == ["loaded: True", "removed: True", "sale began: True", "sale expired: True"]


def test_concurrent_writers_lose_no_item_of_the_cart(cluster):
    assert lines_printed_by("shopping_cart.py", cluster[0]) == ["5 apple", "5 bread", "5 milk"]


def test_a_stale_sibling_does_not_bring_a_removed_item_back(cluster):
    with Client(cluster[0].url) as client:
        cart = Cart(client, "stale")
        cart.add("cake")
        stale = client.get("cart/stale")
        cart.remove("cake")
        client.put("cart/stale", merge([stale.value, b'{"other": "tea"}']), context=stale.context)
        assert len(client.read("cart/stale").siblings) == 2
        assert cart.items() == {"tea": 1}


def test_an_item_that_is_added_beside_a_check_out_is_ordered_or_stays(cluster):
    with Client(cluster[0].url) as client, ThreadPoolExecutor() as devices:
        cart = Cart(client, "racing")
        adding = devices.submit(lambda: [cart.add(f"item {number}") for number in range(30)])
        seen = set()
        while not adding.done():
            seen.update(cart.check_out())
        assert len(seen | set(cart.items())) == 30


def test_every_example_has_a_test():
    tests = Path(__file__).read_text()
    assert [script.name for script in EXAMPLES.glob("*.py") if f'"{script.name}"' not in tests] == []
