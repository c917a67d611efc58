// The sign-in page.
import { failure, redraw, route } from "../acting.js";
import { post, session } from "../api.js";
import { field, form, h, heading, input, prose, show } from "../dom.js";
import { t } from "../words.js";

export async function signIn(code) {
  const refusal = h("div");
  const submit = async ({ secret }) => {
    try {
      await post("/sign-in", { secret });
      session.me = null;
      redraw();
    } catch (error) {
      show(refusal, failure(error));
    }
  };
  // Remove the code from the address, and so from the browser's history.
  if (route().pathname === "/sign-in") history.replaceState(null, "", "#/");
  if (code) await submit({ secret: code });
  return form(
    "sign-in",
    submit,
    heading(t("Sign in")),
    h("p", prose(t("Paste your token, or run `hawser console` for an address that signs you in."))),
    field(t("Token"), input("secret", null, { type: "password", required: true, autofocus: true })),
    refusal,
    h("button.primary", t("Sign in")),
  );
}
