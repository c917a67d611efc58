-- name: key_share
-- The node's offset, and the floors of the rules that it runs or is offered.
SELECT key_offset AS offset, (
  SELECT coalesce(jsonb_object_agg(rule, floor), '{}') FROM key_floors
  WHERE rule IN (SELECT rule FROM assignments WHERE node = $1 AND state <> 'ended')
) AS floors
FROM nodes WHERE id = $1;

-- name: set_floor
-- A floor never falls. If it rises, the nodes that have the rule get a new offer, and are returned.
WITH before AS (SELECT floor FROM key_floors WHERE rule = $1), stored AS (
  INSERT INTO key_floors VALUES ($1, $2, now())
  ON CONFLICT (rule) DO UPDATE SET floor = greatest(key_floors.floor, excluded.floor), read_at = now()
)
SELECT DISTINCT node FROM assignments WHERE rule = $1 AND state <> 'ended' AND $2 > coalesce((SELECT floor FROM before), 0);

-- name: outdated_floors
-- The rules that may have got keys outside their sites' shares since their floor was read: from a load, a healing or a
-- site with wrong settings. So have those with a key clash.
SELECT rule FROM key_floors f JOIN published USING (rule) WHERE
  EXISTS (SELECT FROM snapshots s WHERE s.rule = f.rule AND purpose IN ('load', 'catch_up') AND finished_at > read_at)
  OR EXISTS (SELECT FROM alerts a WHERE kind = 'keys_not_apart' AND coalesce(a.rule, f.rule) = f.rule AND cleared_at > read_at)
  OR EXISTS (SELECT FROM conflicts c WHERE c.rule = f.rule AND closed_at IS NULL AND two_records AND opened_at > read_at);

-- name: interleaved_versions
SELECT v.* FROM published JOIN rule_versions v USING (rule, version) WHERE definition ? 'keys' ORDER BY rule;

-- name: unchecked_notes
-- Those of the assignments whose `keys_kept_apart` is only a note, because a later release than 0.1.0 stored it.
SELECT id FROM assignments JOIN rule_versions USING (rule, version)
WHERE id = ANY($1) AND checks_keys AND definition ? 'keys_kept_apart';

-- name: take_new_key
-- Returns $2, or a step $3 more than the last key that was taken, if that is higher. With $4, the key stays free.
INSERT INTO new_keys VALUES ($1, $2::numeric - $3::integer * $4::boolean::integer)
ON CONFLICT (shore_table) DO UPDATE SET highest = greatest(new_keys.highest + $3, $2) - $3 * $4::integer
RETURNING highest + $3 * $4::integer;

-- name: shore_key_report
SELECT report FROM shore_keys;

-- name: set_shore_key_report
UPDATE shore_keys SET report = $1;
