"""Groups faults into rounds that are injected concurrently. The schedule depends only on the seed."""

import random
from collections.abc import Iterator, Sequence

from chaos.faults import catalog
from chaos.faults.address_changes import build_address_change_fault
from chaos.faults.catalog import PAST_LEASE_SECONDS, PAST_SESSION_SECONDS, Fault
from chaos.faults.database_failover import build_read_only_failover_fault
from chaos.infrastructure.deployment import REPLICAS, SERVICES
from chaos.infrastructure.kafka_client import DECISIONS_TOPIC, DELIVERIES_TOPIC
from chaos.infrastructure.mock_providers import FAILURE_MODES

Round = list[Fault]

_PIPELINE_SERVICES = [service for service in SERVICES if service != "admin"]
_PUBLISHERS = [service for service in _PIPELINE_SERVICES if service != "ledger"]
_CONSUMERS = [service for service in _PIPELINE_SERVICES if service != "ingestion"]
_MAX_FAULTS_PER_ROUND = 6


def _list_faults(rng: random.Random, brokers: int) -> list[Fault]:
    """Return one cycle of faults: every kind, on the services that it applies to."""

    def choose_replica() -> str:
        return rng.choice(REPLICAS)

    return [
        *(catalog.build_kill_fault(service, replica) for service in SERVICES for replica in REPLICAS),
        *(catalog.build_kill_fault(service) for service in SERVICES),
        *(
            catalog.build_kill_fault(service, choose_replica(), PAST_SESSION_SECONDS)
            for service in _CONSUMERS
        ),
        *(catalog.build_unpublished_kill_fault(service) for service in rng.sample(_PUBLISHERS, 3)),
        *(
            catalog.build_storage_kill_fault(component)
            for component in ("postgres", "postgres", "postgres", "kafka")
        ),
        *(catalog.build_leader_loss_fault() for _ in range(2) if brokers >= 3),
        *(
            catalog.build_freeze_fault(service, choose_replica(), PAST_SESSION_SECONDS)
            for service in _PIPELINE_SERVICES
        ),
        *(
            catalog.build_freeze_fault(service, choose_replica(), PAST_LEASE_SECONDS)
            for service in ("sender", "sender", "scheduler")
        ),
        *(catalog.build_restart_fault(service) for service in rng.sample(SERVICES, 4)),
        *(
            catalog.build_response_loss_fault(service, "commit")
            for service in [*SERVICES, *_PIPELINE_SERVICES]
        ),
        *(catalog.build_response_loss_fault(service, "statement") for service in _PIPELINE_SERVICES),
        *(catalog.build_response_loss_fault(service, "publish") for service in _PUBLISHERS),
        *(catalog.build_response_loss_fault(service, "publish", silent=True) for service in _PUBLISHERS),
        *(catalog.build_response_loss_fault(service, "offset commit") for service in _CONSUMERS),
        *(catalog.build_poison_record_fault(service) for service in _CONSUMERS),
        *(catalog.build_republish_fault(topic) for topic in (DECISIONS_TOPIC, DELIVERIES_TOPIC)),
        *(
            catalog.build_provider_fault(failure_mode)
            for failure_mode in FAILURE_MODES * 3
            if failure_mode != "5xx"
        ),
        *(catalog.build_accept_then_5xx_fault() for _ in range(3)),
        *(build_read_only_failover_fault() for _ in range(2)),
        *(build_address_change_fault() for _ in range(4)),
    ]


def _group_into_rounds(candidates: list[Fault], rng: random.Random) -> list[Round]:
    """Group `candidates` into rounds of faults with similar durations and disjoint components."""
    rounds: list[Round] = []
    for fault in sorted(candidates, key=lambda fault: -fault.seconds * rng.uniform(0.6, 1.4)):
        components = set(fault.component.split())
        compatible_rounds = (
            round
            for round in rounds
            if len(round) < _MAX_FAULTS_PER_ROUND
            and not any(components & set(other.component.split()) for other in round)
        )
        if (round := next(compatible_rounds, None)) is None:
            rounds.append(round := [])
        round.append(fault)
    rng.shuffle(rounds)
    return rounds


def generate_rounds(rng: random.Random, brokers: int) -> Iterator[Round]:
    """Yield rounds indefinitely. Offset resets come early, while the topics have few records to replay."""
    yield [catalog.build_provider_fault("reset"), catalog.build_kill_fault("sender", "a")]
    yield from (
        [catalog.build_offset_reset_fault(service) for service in half]
        for half in (_PIPELINE_SERVICES[:4], _PIPELINE_SERVICES[4:])
    )
    yield [
        catalog.build_response_loss_fault(service, "commit", silent=True) for service in _PIPELINE_SERVICES
    ]
    while True:
        yield from _group_into_rounds(_list_faults(rng, brokers), rng)


def select_rounds(rng: random.Random, brokers: int, kinds: Sequence[str]) -> Iterator[Round]:
    """Yield endless rounds of only those faults whose `kind` contains one of `kinds`."""
    while candidates := [
        fault for fault in _list_faults(rng, brokers) if any(kind in fault.kind for kind in kinds)
    ]:
        yield from _group_into_rounds(candidates, rng)
    raise ValueError(f"--kinds {list(kinds)} matches no fault")


def build_graceful_rounds() -> list[Round]:
    return [
        [catalog.build_restart_fault(service) for service in half] for half in (SERVICES[::2], SERVICES[1::2])
    ] + [[catalog.build_restart_fault("sender"), catalog.build_restart_fault("policy")]]
