import { type CSSProperties, useInsertionEffect, useLayoutEffect, useRef, useState } from "react";
import type { PreferencesOptions } from "../browser/preferences-store.ts";
import { ApiError, ConflictError } from "../errors.ts";
import type { QuietHours } from "../generated/models.ts";
import { INITIAL_TEXTS } from "../generated/preference-texts.ts";
import { getDirection, type Language, resolveLocale } from "../locale.ts";
import { usePreferences } from "./hooks.ts";
import {
  CategoryControls,
  MarketingControls,
  Notes,
  QuietHoursControls,
  TimeZoneControl,
} from "./preference-controls.tsx";
import { PREFERENCE_STYLES } from "./preference-styles.ts";

export interface PreferencesProps extends PreferencesOptions {
  /** Replaces texts of `PreferencePage.texts`, by key. */
  texts?: Record<string, string>;
  className?: string;
  style?: CSSProperties;
}

let styleSheet: CSSStyleSheet | undefined;

/** Unlike a style element, an adopted style sheet is not blocked by a content security policy. */
function adoptStyleSheet(): void {
  if (styleSheet) return;
  styleSheet = new CSSStyleSheet();
  styleSheet.replaceSync(PREFERENCE_STYLES);
  document.adoptedStyleSheets.push(styleSheet);
}

/** The recipient's preferences. Each change is saved immediately. */
export function Preferences({ texts: overrides, className = "", style, ...options }: PreferencesProps) {
  const { page, status, actionError, pendingChanges, isSaved, save, showOtherChannels, refresh } =
    usePreferences(options);
  const section = useRef<HTMLElement>(null);
  const [quietHoursDraft, setQuietHoursDraft] = useState<QuietHours>();
  // The server's rendering has no document, so the language is resolved in an effect.
  const [language, setLanguage] = useState<Language>("en");
  useLayoutEffect(() => setLanguage(resolveLocale(options.locale, document.body).language), [options.locale]);
  useInsertionEffect(adoptStyleSheet, []);

  const texts: Record<string, string | undefined> = {
    ...INITIAL_TEXTS[language],
    ...page?.texts,
    ...overrides,
  };
  const props = page && { page, texts, pendingChanges, save };
  const cause = actionError instanceof ConflictError ? actionError.message : texts.error_unavailable;
  // Without a response, or after a server error, the change may have been saved.
  const isRejected = actionError instanceof ApiError && actionError.status < 500;
  const errorText = isRejected
    ? `${texts.error_not_saved} ${cause}`
    : (actionError || status === "failed") && cause;
  const handleShowOtherChannels = () => {
    section.current?.focus(); // The button is about to be removed.
    showOtherChannels();
  };
  return (
    <section
      ref={section}
      tabIndex={-1}
      className={`tocsin-preferences ${className}`.trim()}
      style={style}
      lang={page?.locale ?? language}
      dir={page?.direction ?? getDirection(language)}
      aria-label={texts.title}
    >
      {props && (
        <>
          <header>
            <Notes notes={props.page.notes} />
            <Notes notes={props.page.warnings} className="tocsin-error" />
            {!props.page.categories.length && <p>{texts.no_topics}</p>}
            {props.page.other_channels.length > 0 && (
              <button type="button" onClick={handleShowOtherChannels}>
                {texts.other_channels}
              </button>
            )}
          </header>
          {props.page.categories.map((category) => (
            <CategoryControls key={category.category} category={category} {...props} />
          ))}
          {props.page.marketing.length > 0 && <MarketingControls {...props} />}
          {props.page.quiet_hours_note && (
            <QuietHoursControls draft={quietHoursDraft} setDraft={setQuietHoursDraft} {...props} />
          )}
          <TimeZoneControl {...props} />
        </>
      )}
      <footer>
        <p role="status">
          {status === "loading" ? texts.loading : isSaved && !quietHoursDraft && texts.saved}
        </p>
        <p role="alert" className="tocsin-error">
          {errorText}
        </p>
        {status === "failed" && (
          <button type="button" onClick={refresh}>
            {texts.retry}
          </button>
        )}
      </footer>
    </section>
  );
}
