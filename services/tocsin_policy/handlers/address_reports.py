"""The handler for providers' reports of bounces, complaints, opt-outs, opt-ins and invalid devices."""

from contextlib import suppress

from tocsin.models.policy import Suppression
from tocsin_events import ids
from tocsin_events.control import AddressReport
from tocsin_policy.recipients.devices import delete_invalid_device
from tocsin_policy.recipients.profiles import create_address_normalizer
from tocsin_policy.restrictions import suppressions
from tocsin_policy.restrictions.suppression_patterns import escape_address
from tocsin_runtime.database.transaction import Transaction


async def handle_address_reports(tx: Transaction, reports: list[AddressReport]) -> None:
    # Sort the reports, so that concurrent batches lock suppression entries in the same order.
    for report in sorted(reports, key=lambda report: (report.tenant, report.address)):
        await _handle_report(tx, report)


async def _handle_report(tx: Transaction, report: AddressReport) -> None:
    address = report.address
    if report.report_type == "dead_device":
        await delete_invalid_device(tx, report.tenant, address, report.at or ids.get_current_timestamp())
        return
    with suppress(ValueError):  # An address that cannot be normalized is stored as the provider reported it.
        normalizer = await create_address_normalizer(tx.runtime, tx, report.tenant)
        address = normalizer.normalize_for_channel(report.channel, address)
    reason = "opt_out" if report.report_type == "opt_in" else report.report_type
    entry = Suppression(
        channel=report.channel, address=escape_address(address), reason=reason, sender=report.sender
    )
    await suppressions.apply_report(tx, report, entry)
