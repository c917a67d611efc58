// Shows a problem: what is wrong, why, and the next step.
import { search } from "../api.js";
import { badge, h, link, prose, reason, ruleLink } from "../dom.js";
import { t } from "../words.js";

const TO_CONFLICTS = ["/conflicts", t("Open the conflicts")];
const TO_REJECTIONS = ["/rejections", t("Open the rejections")];
const PLACES = new Map([
  ["conflicts", TO_CONFLICTS],
  ["conflict_overdue", TO_CONFLICTS],
  ["rejections", TO_REJECTIONS],
  ["shore_change_rejected", TO_REJECTIONS],
]);

export function trouble({ kind, severity, title, message, next_step, node, rule, active = true }) {
  const [place, invitation] = PLACES.get(kind) ?? [];
  return h(
    "div.trouble",
    h("div", badge(active ? severity : "plain", t(title)), " ", rule && [ruleLink(rule), ": "], reason(message)),
    active && h("div.quiet", "→ ", prose(t(next_step)), " ", place && link(place + search({ node, rule }), invitation)),
  );
}

export function linkState({ revoked, online }) {
  return revoked ? badge("plain", t("revoked")) : online ? badge("good", t("online")) : badge("notice", t("offline"));
}
