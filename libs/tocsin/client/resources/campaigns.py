"""Campaigns, audiences and segments."""

from collections.abc import Iterable
from itertools import islice

from tocsin.client.base_resource import CrudResource
from tocsin.client.calls import ApiCall, PagedQuery, Tagged, build_path
from tocsin.client.transports import CallGroup, Transport, operation, paged
from tocsin.models.audiences import (
    Audience,
    Campaign,
    Member,
    SavedCampaign,
    SavedSegment,
    Segment,
    SegmentWithSize,
)


def _build_campaign_action_call(key: str, action: str) -> ApiCall[SavedCampaign]:
    return ApiCall("POST", build_path("campaigns", key, action), SavedCampaign)


class CampaignsResource[Mode: Transport](CrudResource[Mode, Campaign, SavedCampaign]):
    _collection, _response_type = "campaigns", SavedCampaign

    @operation
    def start(self, key: str) -> ApiCall[SavedCampaign]:
        return _build_campaign_action_call(key, "start")

    @operation
    def pause(self, key: str) -> ApiCall[SavedCampaign]:
        return _build_campaign_action_call(key, "pause")

    @operation
    def resume(self, key: str) -> ApiCall[SavedCampaign]:
        return _build_campaign_action_call(key, "resume")

    @operation
    def cancel(self, key: str) -> ApiCall[SavedCampaign]:
        return _build_campaign_action_call(key, "cancel")


def _build_members_call(method: str, key: str, recipients: Iterable[str | int]) -> ApiCall[Audience]:
    # Read at most 10,001 ids. The server's limit is 10,000, so it still rejects a longer `recipients`.
    ids = [recipients] if isinstance(recipients, str) else [*islice(recipients, 10_001)]
    return ApiCall(method, build_path("audiences", key, "members"), Audience, {"recipients": ids})


class AudiencesResource[Mode: Transport](CallGroup[Mode]):
    @operation
    def add(self, key: str, recipients: Iterable[str | int]) -> ApiCall[Audience]:
        """Add up to 10,000 recipient ids, creating the audience if it does not exist."""
        return _build_members_call("POST", key, recipients)

    @operation
    def remove(self, key: str, recipients: Iterable[str | int]) -> ApiCall[Audience]:
        return _build_members_call("DELETE", key, recipients)

    @paged
    def members(self, key: str) -> PagedQuery[Member]:
        return PagedQuery(build_path("audiences", key, "members"), Member)

    @operation
    def get(self, key: str) -> ApiCall[Audience]:
        return ApiCall("GET", build_path("audiences", key), Audience)

    @paged
    def list(self, *, recipient: str | None = None) -> PagedQuery[Audience]:
        """List all audiences, or only those that contain `recipient`."""
        return PagedQuery(build_path("audiences"), Audience, {"recipient": recipient})

    @operation
    def delete(self, key: str) -> ApiCall[None]:
        return ApiCall("DELETE", build_path("audiences", key))


class SegmentsResource[Mode: Transport](CrudResource[Mode, Segment, SavedSegment]):
    _collection, _response_type = "segments", SavedSegment

    @operation
    def get(self, key: str, *, size: bool = True) -> ApiCall[SegmentWithSize]:
        """Return the segment. Counting its `size` reads every profile, so it can take seconds."""
        return ApiCall("GET", build_path("segments", key), SegmentWithSize, query={"size": size})

    @operation
    def get_with_etag(self, key: str) -> ApiCall[Tagged[SavedSegment]]:
        """Return the segment without its `size`, and its ETag."""
        path = build_path("segments", key)
        return ApiCall[SavedSegment]("GET", path, SegmentWithSize, query={"size": False}).with_etag()
