"""Type checking of application code that uses the client, without Pydantic's mypy plugin."""

import re
import subprocess
import sys

PROGRAM = """
from datetime import timedelta
from typing import assert_type

from pydantic import BaseModel

from tocsin import AsyncClient, Client, Workflow
from tocsin.models.triggers import Accepted
from tocsin.models.workflows import ChannelStep, DelayStep, SavedWorkflow


class DealWon(BaseModel):
    title: str
    amount: int = 0


class DealLost(BaseModel):
    title: str


deal_won = Workflow[DealWon](
    key="deal-won",
    steps=[DelayStep(delay=timedelta(minutes=5)), ChannelStep(channel="email", if_="data.amount > 1")],
)
plain = Workflow(key="plain", steps=[ChannelStep(channel="sms")])


def call_sync_client(client: Client) -> None:
    assert_type(client.trigger(deal_won, to="ana", data=DealWon(title="Acme")), Accepted)
    client.trigger("by-key", to=["ana", {"audience": "staff"}], data={"any": 1}, workspace="w")
    client.trigger(plain, to="ana")
    client.trigger(deal_won, to="ana")  # expected error
    client.trigger(deal_won, to="ana", data=None)  # expected error
    client.trigger(deal_won, to="ana", data=DealLost(title="Acme"))  # expected error
    client.trigger(deal_won, to="ana", data={"title": "Acme"})  # expected error
    client.trigger(deal_won, to="ana", data=DealWon(amount=1))  # expected error
    client.trigger(deal_won, to="ana", data=DealWon(title=1))  # expected error
    client.trigger("by-key", to="ana", idempotence_key="k")  # expected error
    assert_type(client.workflows.get("deal-won"), SavedWorkflow)
    assert_type(next(client.workflows.list()), SavedWorkflow)
    client.workflows.put("deal-won", DealWon(title="Acme"))  # expected error
    client.send("k", to="ana", channels=["emial"], content={})  # expected error


async def call_async_client(client: AsyncClient) -> None:
    assert_type(await client.trigger(deal_won, to="ana", data=DealWon(title="Acme")), Accepted)
    await client.trigger(deal_won, to="ana", data=DealLost(title="Acme"))  # expected error
    await client.trigger(deal_won, to="ana")  # expected error
    client.workflows.delete("deal-won")  # expected error
    async for saved in client.workflows.list():
        assert_type(saved, SavedWorkflow)
"""


def test_mypy_rejects_exactly_the_invalid_calls(tmp_path, pytestconfig):
    (tmp_path / "app.py").write_text(PROGRAM)
    cache = pytestconfig.rootpath / ".mypy_cache/as-a-user"
    command = [sys.executable, "-m", "mypy", "--strict", "--config-file=", f"--cache-dir={cache}", "app.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    rejected = {int(line) for line in re.findall(r"^app\.py:(\d+): error", report, re.MULTILINE)}
    assert rejected == {
        n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# expected error")
    }, report
