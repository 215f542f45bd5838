// Calls Tocsin through the client that oapi-codegen generates into the package api.
package main

import (
	"context"
	"encoding/json"
	"log"
	"net/http"
	"os"

	"example.test/goclient/api"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func authorize(_ context.Context, request *http.Request) error {
	request.Header.Set("Authorization", "Bearer "+os.Getenv("TOCSIN_API_KEY"))
	return nil
}

func main() {
	ctx := context.Background()
	client := must(api.NewClientWithResponses(os.Getenv("TOCSIN_URL"), api.WithRequestEditorFn(authorize)))

	patched := must(client.PatchRecipientWithResponse(ctx, "ana", nil, api.Profile{Name: new("Ana")}))

	var recipient api.Trigger_To_Item
	if err := recipient.FromTriggerTo0("ana"); err != nil {
		log.Fatal(err)
	}
	trigger := api.Trigger{
		Workflow: "welcome",
		To:       []api.Trigger_To_Item{recipient},
		Data:     &map[string]any{"text": "Hello from Go"},
	}
	accepted := must(client.TriggerWithResponse(ctx, trigger))
	trigger.Workflow = "missing"
	rejected := must(client.TriggerWithResponse(ctx, trigger))

	os.Stdout.Write(must(json.Marshal(map[string]any{
		"recipient":  patched.JSON200,
		"trigger_id": accepted.JSON202.TriggerId,
		"errors":     rejected.ApplicationproblemJSON4XX.Errors,
	})))
}
