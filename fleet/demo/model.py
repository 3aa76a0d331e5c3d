"""The demo's scripted model. Like a real model, it sees only the request."""

import json

from agent_journal.fleet.demo.shop import INVOICES, ORDERS
from agent_journal.fleet.scripted import Json, Reply, say, text, turns_in, use
from agent_journal.fleet.scripted.script import is_side_request
from agent_journal.replay.formats import text_of

BILLING_GOAL = "Bill March."
RESTOCK_GOAL = "Pay the suppliers, and check the stock."
BILLS = {"SUP-1": 8000, "SUP-2": 4500}
PARCEL_GOAL = "Trace order A17."


def refund_goal(order: str) -> str:
    return f"Refund order {order}."


def reply_to(request: Json) -> Reply:
    first_message = text_of(request["messages"][0]["content"])
    if first_message.startswith(BILLING_GOAL):
        return _bill(request)
    if first_message == RESTOCK_GOAL:
        return _restock(request)
    if first_message.startswith(PARCEL_GOAL):
        return _look_for_parcel(request, was_reset=first_message != PARCEL_GOAL)
    return _refund(request, next(order for order in ORDERS if order in first_message))


def _bill(request: Json) -> Reply:
    replies = [
        _call("I will see what is unpaid.", "open_invoices"),
        *(_call(f"Next, {name}.", "charge", invoice=name, cents=n) for name, n in INVOICES.items()),
        say("All the invoices are paid."),
    ]
    return replies[turns_in(request)]


def _restock(request: Json) -> Reply:
    first, second = (
        _call(f"Paying {name}.", "pay_supplier", invoice=name, cents=cents)
        for name, cents in BILLS.items()
    )
    checking = _call("I will check the stock.", "check_stock")
    return [first, checking, second, say("The suppliers are paid.")][turns_in(request)]


def _look_for_parcel(request: Json, was_reset: bool) -> Reply:
    """Repeats the same call until it gets a new conversation."""
    if is_side_request(request):  # the request for a handoff summary
        notes = {"done": ["Looked the order up."], "next": ["Ask the carrier directly."]}
        return say(json.dumps(notes))
    if was_reset and turns_in(request):
        return say(_last_result(request)["content"])
    if was_reset:
        return _call(
            "I will ask the carrier.", "ask_carrier", carrier="Northway", parcel="PX-90210"
        )
    if turns_in(request):
        return _call("Let me check the tracking.", "track_parcel", parcel="PX-90210")
    return _call("I will look the order up.", "find_order", order="A17")


def _refund(request: Json, order: str) -> Reply:
    match turns_in(request):
        case 0:
            return _call("I will look the order up.", "find_order", order=order)
        case 1:
            return _call("It qualifies for a refund.", "refund", order=order, cents=ORDERS[order])
        case _:
            return say(_last_result(request)["content"])


def _call(words: str, tool: str, **args: object) -> Reply:
    return Reply([text(words), use(tool, **args)])


def _last_result(request: Json) -> Json:
    contents = (each["content"] for each in request["messages"] if each["role"] == "user")
    blocks = [block for content in contents if isinstance(content, list) for block in content]
    return [block for block in blocks if block["type"] == "tool_result"][-1]
