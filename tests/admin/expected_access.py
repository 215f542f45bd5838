"""Who may call each route. This table is written by hand, so that it does not depend on the routes' code.

Each line lists methods and a path. A new route needs a line here.
"""

# The credentials are API keys named after their one scope, members, the admin key and a recipient token.
VIEWER, SUPPORT, EDITOR, ADMIN = (f"role {role}" for role in ("viewer", "support", "editor", "admin"))
ADMIN_KEY, TOKEN, NO_CREDENTIAL = "admin key", "recipient token", "no credential"
SCOPE_KEYS = {"trigger", "read", "manage", "tokens", "recipients", "support"}

_TRIGGER = {"trigger", EDITOR, ADMIN}
_MANAGE = {"manage", EDITOR, ADMIN}
_SUPPORT = {"support", SUPPORT, *_MANAGE}
_READ = {"read", VIEWER, *_SUPPORT}
_EVERYONE = {*SCOPE_KEYS, *_READ, ADMIN_KEY, TOKEN, NO_CREDENTIAL}

API_ROUTES = [
    (
        _EVERYONE,
        """
        GET /v1/unsubscribe
        GET /v1/unsubscribe/
        GET,HEAD,POST /v1/unsubscribe/{token}
        POST /v1/callbacks/{tenant}/{key}
        GET,HEAD /l/{token}
        """,
    ),
    (
        {ADMIN_KEY},
        """
        GET,PUT /v1/clock
        GET /v1/tenants
        GET,PUT,DELETE /v1/tenants/{id}
        GET /v1/sources
        GET,PUT,DELETE /v1/sources/{key}
        POST /v1/sources/{key}/diff
        POST /v1/failures/{id}/fail-messages
        """,
    ),
    (
        {ADMIN_KEY, ADMIN},
        """
        GET,POST /v1/keys
        GET,DELETE /v1/keys/{id}
        GET /v1/members
        GET,PUT,DELETE /v1/members/{key}
        """,
    ),
    (
        _TRIGGER,
        """
        POST /v1/trigger
        POST /v1/trigger/batch
        POST /v1/send
        POST /v1/events
        POST /v1/cancel
        """,
    ),
    (_TRIGGER | _MANAGE, "POST /v1/messages/{id}/read"),
    ({"tokens", *_MANAGE}, "POST /v1/tokens"),
    (
        _READ,
        """
        GET /v1/branding
        GET /v1/branding/workspaces
        GET /v1/campaigns
        GET /v1/campaigns/{key}
        GET /v1/categories
        GET /v1/categories/{key}
        GET /v1/centrifugo
        POST /v1/explain
        POST /v1/explain/data
        GET /v1/exports/{recipient}
        GET /v1/layouts
        GET /v1/layouts/{key}
        GET /v1/layouts/{key}/diff
        GET /v1/layouts/{key}/versions
        GET /v1/messages
        GET /v1/messages/{id}
        GET /v1/pauses
        GET /v1/pauses/{key}
        GET /v1/preferences
        GET /v1/provider-types
        GET /v1/providers
        GET /v1/providers/{key}
        POST /v1/providers/{key}/diff
        GET /v1/runs
        GET /v1/runs/{id}
        GET /v1/sandbox
        GET /v1/sandbox/{message_id}
        GET /v1/segments
        GET /v1/segments/{key}
        GET /v1/settings
        GET /v1/stats
        GET /v1/suppressions
        GET /v1/suppressions/{id}
        GET /v1/templates
        GET /v1/templates/{key}
        GET /v1/templates/{key}/diff
        GET /v1/templates/{key}/versions
        POST /v1/templates/{key}/preview
        GET /v1/workflows
        GET /v1/workflows/{key}
        GET /v1/workflows/{key}/diff
        GET /v1/workflows/{key}/versions
        GET /v1/workspaces
        GET /v1/workspaces/{id}
        """,
    ),
    (
        {ADMIN_KEY, *_READ},
        """
        GET /v1/audit
        GET /v1/audit/export
        GET /v1/failures
        GET /v1/failures/audit
        GET /v1/failures/count
        GET /v1/failures/{id}
        """,
    ),
    (
        {TOKEN, *_READ},
        """
        GET /v1/inbox/{recipient}
        GET /v1/inbox/{recipient}/counts
        GET /v1/inbox/{recipient}/stream
        """,
    ),
    (
        {"recipients", *_READ},
        """
        GET /v1/audiences
        GET /v1/audiences/{key}
        GET /v1/audiences/{key}/members
        GET /v1/recipients
        GET /v1/recipients/{id}
        """,
    ),
    (
        {TOKEN, "recipients", *_READ},
        """
        GET /v1/recipients/{id}/choices
        GET /v1/recipients/{id}/consents
        GET /v1/recipients/{id}/devices
        GET /v1/recipients/{id}/mutes
        GET /v1/recipients/{id}/preference-page
        GET /v1/recipients/{id}/preferences
        GET /v1/workspaces/{id}/preferences
        """,
    ),
    (
        {"recipients", *_MANAGE},
        """
        DELETE /v1/audiences/{key}
        POST,DELETE /v1/audiences/{key}/members
        POST /v1/recipients
        PUT,PATCH,DELETE /v1/recipients/{id}
        """,
    ),
    (
        {TOKEN, "recipients", *_MANAGE},
        """
        POST /v1/recipients/{id}/devices
        DELETE /v1/recipients/{id}/devices/{device}
        PUT,PATCH,DELETE /v1/workspaces/{id}/preferences
        """,
    ),
    (
        {TOKEN, "recipients", *_SUPPORT},
        """
        PATCH /v1/recipients/{id}/preference-page
        PUT,DELETE /v1/recipients/{id}/mutes/{subject}
        PUT,PATCH,DELETE /v1/recipients/{id}/preferences
        """,
    ),
    (
        _SUPPORT,
        """
        POST /v1/messages/{id}/resend
        POST /v1/messages/{id}/retry
        POST /v1/suppressions
        DELETE /v1/suppressions/{id}
        """,
    ),
    (
        # The action `discard` also needs `manage`; see test_access.py.
        {ADMIN_KEY, *_SUPPORT},
        """
        POST /v1/failures/{action}
        POST /v1/failures/{id}/{action}
        """,
    ),
    (
        {TOKEN, *_MANAGE},
        """
        POST /v1/inbox/{recipient}/read-all
        POST /v1/inbox/{recipient}/seen-all
        DELETE /v1/inbox/{recipient}/{id}
        POST /v1/inbox/{recipient}/{id}/read
        POST /v1/inbox/{recipient}/{id}/seen
        POST /v1/inbox/{recipient}/{id}/unread
        """,
    ),
    (
        _MANAGE,
        """
        PUT,DELETE /v1/branding
        PUT,DELETE /v1/campaigns/{key}
        POST /v1/campaigns/{key}/cancel
        POST /v1/campaigns/{key}/pause
        POST /v1/campaigns/{key}/resume
        POST /v1/campaigns/{key}/start
        PUT,DELETE /v1/categories/{key}
        PUT,DELETE /v1/centrifugo
        GET /v1/endpoints/{recipient}
        POST /v1/endpoints/{recipient}/rotate
        GET /v1/fetch-secret
        POST /v1/fetch-secret/rotate
        PUT,DELETE /v1/layouts/{key}
        POST /v1/layouts/{key}/rollback
        POST /v1/pauses
        PUT,DELETE /v1/pauses/{key}
        POST /v1/pauses/{key}/discard
        POST /v1/pauses/{key}/resume
        PUT,PATCH,DELETE /v1/preferences
        PUT,DELETE /v1/providers/{key}
        POST /v1/providers/{key}/test
        PUT,DELETE /v1/segments/{key}
        PUT,PATCH /v1/settings
        POST /v1/sources/{key}/preview
        GET /v1/status-webhooks
        GET,PUT,DELETE /v1/status-webhooks/{key}
        PUT,DELETE /v1/templates/{key}
        POST /v1/templates/{key}/rollback
        PUT,DELETE /v1/workflows/{key}
        POST /v1/workflows/{key}/rollback
        PUT,DELETE /v1/workspaces/{id}
        """,
    ),
]

# The least access that may submit each console form. Console pages have no access of their own: they call
# the API with their session's credential.
CONSOLE_LEVELS = [VIEWER, SUPPORT, EDITOR, ADMIN, ADMIN_KEY]
CONSOLE_FORMS = [
    (
        VIEWER,
        """
        POST /console/sign-in
        POST /console/sign-out
        POST /console/tenants/{id}/show
        POST /console/{path:path}
        """,
    ),
    (
        SUPPORT,
        """
        POST /console/failures/{action}
        POST /console/failures/{id}/{action}
        POST /console/messages/{id}/resend
        POST /console/recipients/{id}
        POST /console/recipients/{id}/mutes/{subject}/delete
        POST /console/suppressions
        POST /console/suppressions/{id}/lift
        """,
    ),
    (
        EDITOR,
        """
        POST /console/campaigns/{key}/{action}
        POST /console/inbox
        POST /console/pauses
        POST /console/pauses/{key}
        POST /console/providers/{key}/test
        POST /console/recipients/{id}/erase
        POST /console/settings
        POST /console/workflows/{key}
        POST /console/campaigns/{key}/delete
        POST /console/campaigns/-/new
        POST /console/campaigns/{key}/edit
        POST /console/providers/-/new
        POST /console/providers/{key}/edit
        POST /console/segments/-/new
        POST /console/segments/{key}/edit
        POST /console/templates/-/new
        POST /console/templates/{key}/edit
        POST /console/workflows/-/new
        POST /console/workflows/{key}/edit
        POST /console/templates/{key}/versions
        POST /console/workflows/{key}/versions
        """,
    ),
    (
        ADMIN,
        """
        POST /console/keys
        POST /console/keys/{id}/revoke
        POST /console/members
        POST /console/members/{key}/remove
        POST /console/members/{key}/role
        """,
    ),
    (
        ADMIN_KEY,
        """
        POST /console/clock
        POST /console/failures/{id}/fail-messages
        POST /console/tenants
        """,
    ),
]


def parse_table(table):
    """Return the access of each (method, path) in `table`."""
    return {
        (method, line.split()[1]): access
        for access, lines in table
        for line in lines.strip().splitlines()
        for method in line.split()[0].split(",")
    }
