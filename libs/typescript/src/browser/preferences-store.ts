import type { PageChannel, PreferencePage, PreferencePageChange } from "../generated/models.ts";
import { encodePath } from "../http.ts";
import type { RecipientClient } from "./client.ts";
import { Store, type StoreState } from "./store.ts";

export interface PreferencesOptions {
  /** The language of the texts. Default: the recipient's locale, else the browser's. */
  locale?: string | undefined;
  /** Channels to show without a stored address, because your triggers supply the address. */
  includeChannels?: readonly PageChannel["channel"][] | undefined;
}

export interface PreferencesState extends StoreState {
  /** What will be sent, with translated labels. It has only the changes that the server has saved. */
  readonly page: PreferencePage | null;
  /** The changes that are being saved, oldest first. */
  readonly pendingChanges: readonly PreferencePageChange[];
  /** Whether every change since the store was last idle has been saved. */
  readonly isSaved: boolean;
}

/** A recipient's preferences. The server decides which controls exist and what they show. */
export class PreferencesStore extends Store<PreferencesState> {
  readonly #locale: string | undefined;
  #includeChannels: readonly PageChannel["channel"][];

  constructor(client: RecipientClient, { locale, includeChannels = [] }: PreferencesOptions = {}) {
    super(client, {
      status: "loading",
      loadError: null,
      actionError: null,
      page: null,
      pendingChanges: [],
      isSaved: false,
    });
    this.#locale = locale;
    this.#includeChannels = includeChannels;
  }

  /** Load the page again, with controls for its `other_channels`. */
  readonly showOtherChannels = (): Promise<void> => {
    const otherChannels = this.getState().page?.other_channels ?? [];
    this.#includeChannels = [...new Set([...this.#includeChannels, ...otherChannels])];
    return this.refresh();
  };

  /** Save `change`, after the earlier changes. Resolve to whether it was saved. */
  readonly save = async (change: PreferencePageChange): Promise<boolean> => {
    this.update({ pendingChanges: [...this.getState().pendingChanges, change], isSaved: false });
    const isSaved = await this.runAction(() =>
      this.enqueue(async () => this.update({ page: await this.#request("PATCH", change) })),
    );
    const pendingChanges = this.getState().pendingChanges.slice(1);
    this.update({
      pendingChanges,
      isSaved: !pendingChanges.length && !this.getState().actionError && isSaved,
    });
    if (!isSaved) await this.refresh(); // A rejected change means that the page may be out of date.
    return isSaved;
  };

  protected async load(signal: AbortSignal): Promise<void> {
    const page = await this.#request("GET");
    if (!signal.aborted) this.update({ status: "ready", loadError: null, page });
  }

  #request(method: string, body?: PreferencePageChange): Promise<PreferencePage> {
    const { recipient, workspace } = this.client;
    const query = { workspace, locale: this.#locale, include_channel: this.#includeChannels };
    const options = { query, body, keepalive: !!body };
    return this.client.request(method, encodePath`/v1/recipients/${recipient}/preference-page`, options);
  }
}
