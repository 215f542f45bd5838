"""The editors of campaigns and of the segments that they are sent to."""

from typing import ClassVar

from tocsin.models.audiences import Campaign, SavedCampaign, Segment, SegmentWithSize
from tocsin.models.base import Json
from tocsin_admin.console.editors.base import Editor, Section
from tocsin_admin.console.editors.schema import Presentation
from tocsin_admin.web.html import build_url

_SCHEDULE_FIELDS = ("send_at", "local_time", "cron", "time_zone", "rate")


class CampaignEditor(Editor):
    kind = "campaign"
    model = Campaign
    response_model = SavedCampaign
    deletion_warning = "Its schedule and its pending messages are cancelled."
    presentations: ClassVar = {
        "workflow": Presentation(suggestions="workflows"),
        "audience": Presentation(hint="A list of recipients.", is_primary=True, suggestions="audiences"),
        "segment": Presentation(
            hint="A filter, in place of an audience.", is_primary=True, suggestions="segments"
        ),
        "data": Presentation(hint="The data of the trigger, as JSON.", is_primary=True),
        "marketing": Presentation(is_primary=True),
        "send_at": Presentation(hint="Default: when you start the campaign.", is_primary=True),
        "cron": Presentation("Repeat", "A cron expression.", is_primary=True),
        "rate": Presentation(is_primary=True),
    }

    def build_sections(self) -> list[Section]:
        return [
            self.build_section("Campaign", exclude=_SCHEDULE_FIELDS),
            self.build_section("Schedule", *_SCHEDULE_FIELDS),
        ]

    def describe_save(self, saved: Json) -> str:
        is_started = saved["status"] not in ("draft", "failed")
        return super().describe_save(saved) + ("" if is_started else " Nothing is sent until you start it.")


class SegmentEditor(Editor):
    kind = "segment"
    model = Segment
    response_model = SegmentWithSize
    deletion_warning = "Campaigns that use it will fail to start."
    presentations: ClassVar = {"filter": Presentation(kind="multiline")}
    read_params: ClassVar = {"size": False}

    def get_saved_url(self, key: str) -> str:
        return build_url("segments", key)
