import subprocess
import sys
from pathlib import Path

from examples.shopping_cart import Cart, merge
from kvstore import Client

EXAMPLES = Path(__file__).parent.parent / "examples"


def lines_printed_by(script, node):
    done = subprocess.run([sys.executable, EXAMPLES / script, node.url], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_sessions_end_by_log_out_and_by_expiry(cluster):
    printed = lines_printed_by("session_store.py", cluster[0])
    assert printed == ["logged in: ada", "logged out: None", "expired: None"]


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
