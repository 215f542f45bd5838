"""The audit log as a CSV download."""

import csv
import io
from collections.abc import AsyncIterator, Iterable
from typing import Any

from fastapi.responses import StreamingResponse

from tocsin.models.audit import CSV_COLUMNS, AuditLogEntry
from tocsin.utils.spreadsheets import format_cell

_CHUNK_LENGTH = 64 * 1024


async def stream_audit_csv(entries: AsyncIterator[AuditLogEntry]) -> StreamingResponse:
    """Read the first entry before responding, so that an invalid filter or an outage gets an error status."""
    first_entry = await anext(entries, None)

    async def generate_chunks() -> AsyncIterator[str]:
        buffer = io.StringIO()
        buffer.write("\N{BYTE ORDER MARK}")  # Without it, Excel decodes the file with the local code page.
        # Quote every cell, because a spreadsheet may also split on semicolons or tabs.
        writer = csv.writer(buffer, quoting=csv.QUOTE_ALL)

        def write_rows(rows: Iterable[Iterable[Any]]) -> None:
            writer.writerows(map(format_cell, row) for row in rows)

        write_rows([CSV_COLUMNS, *(first_entry.list_csv_rows() if first_entry else ())])
        async for entry in entries:
            write_rows(entry.list_csv_rows())
            if buffer.tell() >= _CHUNK_LENGTH:
                yield buffer.getvalue()
                buffer.seek(0)
                buffer.truncate()
        yield buffer.getvalue()

    headers = {"Content-Disposition": 'attachment; filename="audit.csv"', "Cache-Control": "no-store"}
    return StreamingResponse(generate_chunks(), headers=headers, media_type="text/csv")
