"""Request body annotations that let a PUT accept the body of the matching GET."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from tocsin.models.base import Model
from tocsin.models.preferences import Preferences, PreferencesView


def ignore_read_only_fields(body_model: type[Model], response_model: type[Model]) -> BeforeValidator:
    """Return a validator that removes the fields which only `response_model` has."""
    names = response_model.model_fields.keys() - body_model.model_fields.keys()

    def remove_fields(body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {name: value for name, value in body.items() if name not in names}

    return BeforeValidator(remove_fields)


def _extract_document(body: Any) -> Any:
    """Return the `data` of a PreferencesView. Its other fields are derived from `data` and other levels."""
    is_view = isinstance(body, dict) and {"data", "time_zone"} <= body.keys() <= {
        *PreferencesView.model_fields
    }
    return body["data"] if is_view else body


PreferencesBody = Annotated[Preferences, BeforeValidator(_extract_document)]
