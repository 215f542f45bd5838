/** The controls of `<Preferences>`. Each shows its pending change, if it has one, and else the saved value. */

import { type FocusEvent, useMemo } from "react";
import type * as models from "../generated/models.ts";

const DIGEST_CHOICES = ["off", "hourly", "daily", "weekly"] as const;
const DEFAULT_QUIET_HOURS = { start: "22:00", end: "07:00" };

export interface ControlProps {
  page: models.PreferencePage;
  texts: Record<string, string | undefined>;
  pendingChanges: readonly models.PreferencePageChange[];
  save(change: models.PreferencePageChange): Promise<boolean>;
}

function findPendingValue<Value>(
  { pendingChanges }: ControlProps,
  select: (change: models.PreferencePageChange) => Value | undefined,
): Value | undefined {
  return pendingChanges.map(select).findLast((value) => value !== undefined);
}

export function Notes({
  notes,
  className = "tocsin-note",
}: {
  notes: (string | null | undefined)[];
  className?: string;
}) {
  return [...new Set(notes)].map(
    (note) =>
      note && (
        <p key={note} className={className}>
          {note}
        </p>
      ),
  );
}

export function CategoryControls({ category, ...props }: ControlProps & { category: models.PageCategory }) {
  const { page, texts, save } = props;
  const { category: key, digest } = category;
  const digestValue = findPendingValue(props, (change) => change.categories?.[key]?.digest) ?? digest?.value;
  return (
    <fieldset>
      <legend>{category.title}</legend>
      <Notes notes={[category.description, ...category.notes]} />
      <div className="tocsin-controls">
        {category.channels.map(({ channel, label, state, editable, needs_consent }) => {
          const pending = findPendingValue(props, (change) => change.categories?.[key]?.channels?.[channel]);
          const isMixed = pending === undefined && state === "mixed";
          const isChecked = pending ?? state === "on";
          // Without consent, a mixed channel cannot be turned on completely, so a click turns it off.
          const nextValue = isMixed ? !needs_consent : !isChecked;
          return (
            <label key={channel}>
              <input
                type="checkbox"
                aria-label={label}
                checked={isChecked}
                disabled={!editable}
                ref={(input) => {
                  if (input) input.indeterminate = isMixed;
                }}
                onChange={() => save({ categories: { [key]: { channels: { [channel]: nextValue } } } })}
              />
              {page.channels.find((column) => column.channel === channel)?.label}
            </label>
          );
        })}
        {digest && (
          <label>
            {texts.digest}
            <select
              aria-label={digest.label}
              value={digestValue}
              onChange={({ target }) =>
                save({ categories: { [key]: { digest: target.value as models.Choice["digest"] } } })
              }
            >
              {digestValue === "mixed" && <option value="mixed">{texts.digest_mixed}</option>}
              {DIGEST_CHOICES.map((choice) => (
                <option key={choice} value={choice}>
                  {texts[`digest_${choice}`]}
                </option>
              ))}
            </select>
          </label>
        )}
      </div>
    </fieldset>
  );
}

export function MarketingControls(props: ControlProps) {
  const { page, texts, save } = props;
  return (
    <fieldset>
      <legend>{texts.marketing}</legend>
      <Notes notes={[texts.marketing_note]} />
      <div className="tocsin-controls">
        {page.marketing.map(({ channel, label, granted, editable }) => (
          <label key={channel}>
            <input
              type="checkbox"
              checked={findPendingValue(props, (change) => change.marketing?.[channel]) ?? granted}
              disabled={!editable}
              onChange={({ target }) => save({ marketing: { [channel]: target.checked } })}
            />
            {label}
          </label>
        ))}
      </div>
    </fieldset>
  );
}

export interface QuietHoursProps extends ControlProps {
  /** Times that are being typed, and have not been saved. */
  draft: models.QuietHours | undefined;
  setDraft(draft: models.QuietHours | undefined): void;
}

export function QuietHoursControls({ draft, setDraft, ...props }: QuietHoursProps) {
  const { page, texts, save } = props;
  const pending = findPendingValue(props, (change) => change.quiet_hours);
  const quietHours = pending === undefined ? page.quiet_hours : pending;
  const times = draft ?? quietHours;
  // A time input reports every keystroke, so the times are saved on Enter, or when the focus leaves both.
  const saveDraft = () => {
    if (draft?.start && draft.end) save({ quiet_hours: draft });
    setDraft(undefined);
  };
  const handleBlur = ({ relatedTarget }: FocusEvent) => relatedTarget?.matches("[type=time]") || saveDraft();
  return (
    <fieldset>
      <legend>{texts.quiet_hours}</legend>
      <Notes notes={[page.quiet_hours_note]} />
      <div className="tocsin-controls">
        <label>
          <input
            type="checkbox"
            checked={!!quietHours}
            onChange={({ target }) => save({ quiet_hours: target.checked ? DEFAULT_QUIET_HOURS : null })}
          />
          {texts.quiet_hours_switch}
        </label>
        {times &&
          (["start", "end"] as const).map((name) => (
            <label key={name}>
              {texts[`quiet_hours_${name}`]}
              <input
                type="time"
                value={times[name]}
                onChange={({ target }) => setDraft({ ...times, [name]: target.value })}
                onBlur={handleBlur}
                onKeyDown={({ key }) => key === "Enter" && saveDraft()}
              />
            </label>
          ))}
      </div>
    </fieldset>
  );
}

export function TimeZoneControl(props: ControlProps) {
  const { page, texts, save } = props;
  const value = findPendingValue(props, (change) => change.time_zone) ?? page.time_zone;
  const names = useMemo(
    () => [...new Set([value, "UTC", ...Intl.supportedValuesOf("timeZone")])].sort(),
    [value],
  );
  return (
    <fieldset>
      <label>
        {texts.time_zone}
        <select value={value} onChange={({ target }) => save({ time_zone: target.value })}>
          {names.map((name) => (
            <option key={name} value={name}>
              {name.replaceAll("_", " ")}
            </option>
          ))}
        </select>
      </label>
    </fieldset>
  );
}
