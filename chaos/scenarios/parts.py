"""The parts that `--only` selects. Each runs its experiments and adds the results to the report."""

import random
from collections.abc import Iterable, Sequence

from chaos.experiment import ExperimentResult, start_experiment
from chaos.faults import catalog, rounds
from chaos.infrastructure.deployment import Deployment
from chaos.report import ChaosReport
from chaos.scenarios import deleted_records, input_limits, overload, poison_rows
from chaos.scenarios.mutations import MUTATIONS, apply_mutation


async def run_fault_rounds(
    deployment: Deployment,
    name: str,
    seed: int,
    fault_rounds: Iterable[rounds.Round],
    rate: float,
    *,
    graceful: bool = False,
) -> ExperimentResult:
    # A graceful run uses a long provider timeout. On a slow machine a call could otherwise time out, and its
    # `unknown` attempt would be a violation.
    async with start_experiment(
        deployment, name, seed, tenant_count=2, call_seconds=120 if graceful else 5
    ) as experiment:
        async with experiment.generate_traffic(rate):
            await experiment.measure_recovery()
            for round in fault_rounds:
                await experiment.run_round(round)
        return await experiment.verify(graceful=graceful)


async def run_mutation_experiment(
    deployment: Deployment, seed: int, names: Iterable[str]
) -> ExperimentResult:
    mutations = [MUTATIONS[name] for name in names]
    async with start_experiment(deployment, f"broken {' and '.join(names)}", seed) as experiment:
        async with experiment.generate_traffic(100):
            for mutation in mutations:
                async with apply_mutation(deployment, mutation):
                    await experiment.measure_recovery()
                    await experiment.inject_faults([mutation.exposed_by])
            await experiment.measure_recovery()
        return await experiment.verify(idle_timeout=3, quiet=True)


async def run_graceful_restarts(deployment: Deployment, report: ChaosReport) -> None:
    report.add_result(
        await run_fault_rounds(
            deployment, "graceful restarts", report.seed, rounds.build_graceful_rounds(), 300, graceful=True
        )
    )


async def run_random_faults(
    deployment: Deployment,
    report: ChaosReport,
    min_faults: int,
    min_messages: int,
    rate: float,
    kinds: Sequence[str],
) -> None:
    rng, brokers = random.Random(report.seed), len(deployment.brokers)
    fault_rounds = (
        rounds.select_rounds(rng, brokers, kinds) if kinds else rounds.generate_rounds(rng, brokers)
    )
    async with start_experiment(deployment, "faults", report.seed, tenant_count=4) as experiment:
        async with experiment.generate_traffic(rate):
            await experiment.measure_recovery()
            for round in fault_rounds:
                if (
                    experiment.result.faults.total() >= min_faults
                    and experiment.traffic.offered_count >= min_messages
                ):
                    break
                await experiment.run_round(round)
        report.add_result(await experiment.verify())


async def run_outages(deployment: Deployment, report: ChaosReport) -> None:
    async with start_experiment(deployment, "outages", report.seed) as experiment:
        await experiment.measure_recovery()
        for component in ("postgres", "kafka"):
            for method in ("frozen", "killed"):
                report.add_row("outages", await overload.measure_outage(experiment, component, method, 8))
        report.add_result(await experiment.verify())


async def run_overload(deployment: Deployment, report: ChaosReport) -> None:
    async with start_experiment(deployment, "overload", report.seed) as experiment:
        report.add_row("overload", await overload.measure_overload(experiment, 60_000, padding=2048))
        report.add_row("rate limit", await overload.measure_rate_limit(experiment, 50, 5))
        report.add_row("limits", await input_limits.check_input_limits(experiment))
        report.add_result(await experiment.verify())


async def run_deletion(deployment: Deployment, report: ChaosReport) -> None:
    async with start_experiment(deployment, "deleted records", report.seed, tenant_count=2) as experiment:
        await deleted_records.delete_internal_records(experiment)
        await deleted_records.delete_source_records(experiment)
        await experiment.check_readiness("deleted records")
        report.add_result(await experiment.verify())


async def run_poison(deployment: Deployment, report: ChaosReport) -> None:
    async with start_experiment(deployment, "poison rows", report.seed, tenant_count=2) as experiment:
        async with experiment.generate_traffic(20):
            await experiment.measure_recovery()
            await poison_rows.corrupt_task_rows(experiment)
            experiment.result.recoveries.append((await experiment.measure_recovery(), "poison rows"))
            await poison_rows.corrupt_cleaner_row(experiment)
            await experiment.check_readiness("poison rows")
        report.add_result(await experiment.verify())


async def run_mutations(deployment: Deployment, report: ChaosReport) -> None:
    for name, mutation in MUTATIONS.items():
        report.add_mutation_result(
            await run_mutation_experiment(deployment, report.seed, [name]), mutation.expected_violation
        )


async def run_single_process(deployment: Deployment, report: ChaosReport) -> None:
    report.add_result(
        await run_fault_rounds(
            deployment, "`tocsin up`", report.seed, [[catalog.build_up_kill_fault()]] * 4, 500
        )
    )
