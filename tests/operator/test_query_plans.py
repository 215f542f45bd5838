"""PostgreSQL caches the plan that it builds for an empty table, so that plan must also suit a large table."""

import importlib
import pkgutil
import re

import pytest
from pydantic_core import from_json

from tests.support.stack import run_stack
from tocsin_cli.server.runner import SERVICES

_INDEX = """
SELECT ARRAY(SELECT pg_get_indexdef(indexrelid, n, TRUE) FROM generate_series(1, indnkeyatts) n)
FROM pg_index WHERE indexrelid = $1::text::regclass
"""


def iter_statements(service):
    package = importlib.import_module(f"tocsin_{service}")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        for name, value in vars(importlib.import_module(module.name)).items():
            if isinstance(value, str) and re.match(r"\s*(SELECT|WITH|INSERT|UPDATE|DELETE)\b[^{]*$", value):
                yield f"{module.name}.{name}", value


def iter_index_scans(plan):
    if "Index Cond" in plan:
        yield plan["Index Name"], plan["Index Cond"]
    for subplan in plan.get("Plans", ()):
        yield from iter_index_scans(subplan)


async def explain_statement(tx, sql):
    arguments = ", ".join("NULL" for _ in (await tx.connection.prepare(sql)).get_parameters())
    await tx.execute(f"SET LOCAL plan_cache_mode = force_generic_plan; PREPARE planned AS {sql}")
    plan = await tx.fetchval(f"EXPLAIN (FORMAT JSON) EXECUTE planned{arguments and f'({arguments})'}")
    await tx.execute("DEALLOCATE planned")
    return from_json(plan)[0]["Plan"]


@pytest.fixture(scope="module")
async def empty_stack(postgres):
    async with run_stack(postgres) as stack:
        yield stack


@pytest.mark.parametrize("service", SERVICES)
async def test_no_lookup_skips_a_leading_column_of_its_index(empty_stack, service):
    violations = []
    for name, sql in iter_statements(service):
        async with empty_stack.runtimes[service].transaction() as tx:
            for index, condition in iter_index_scans(await explain_statement(tx, sql)):
                columns = await tx.fetchval(_INDEX, index)
                is_used = [bool(re.search(rf"(?<![.\w]){column}\b", condition)) for column in columns]
                if is_used != sorted(is_used, reverse=True):
                    violations.append(f"{name} reads {index} {columns} by {condition}")
    assert not violations, "\n".join(violations)
