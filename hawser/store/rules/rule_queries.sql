-- name: lock_rules
-- Serialises all changes to rules and assignments, until the transaction ends.
SELECT pg_advisory_xact_lock(hashtext('hawser rules'));

-- name: latest_versions
SELECT DISTINCT ON (rule) * FROM version_states WHERE $1::text IS NULL OR rule > $1 ORDER BY rule, version DESC LIMIT $2;

-- name: has_rule
SELECT EXISTS (SELECT FROM rule_versions WHERE rule = $1);

-- name: versions_of
SELECT * FROM version_states WHERE rule = $1 ORDER BY version;

-- name: version
SELECT * FROM rule_versions WHERE (rule, version) = ($1, $2);

-- name: approve
-- Returns no row if the version has been approved before.
INSERT INTO approvals VALUES ($1, $2, $3) ON CONFLICT DO NOTHING RETURNING true;

-- name: published_versions
SELECT v.* FROM published JOIN rule_versions v USING (rule, version) ORDER BY rule;

-- name: published_numbers
SELECT rule, version FROM published WHERE rule = ANY($1);

-- name: add_version
INSERT INTO rule_versions (rule, version, definition, target, author) VALUES ($1, $2, $3, $4, $5);

-- name: publish
INSERT INTO published VALUES ($1, $2) ON CONFLICT (rule) DO UPDATE SET version = excluded.version;

-- name: retire
DELETE FROM published WHERE rule = $1;

-- name: add_publication
INSERT INTO publications (versions, approver) VALUES ($1, $2) RETURNING id;

-- name: publication
SELECT versions, approver, created_at, offered, finished FROM publications WHERE id = $1;

-- name: mark_offered
UPDATE publications SET offered = true WHERE id = $1;

-- name: mark_finished
UPDATE publications SET finished = true WHERE id = $1;

-- name: open_publications
SELECT id FROM publications WHERE NOT finished;

-- name: shore_has_switched
-- Whether the shore makes commands under exactly the assignments that it should, for those rules or for all.
SELECT NOT EXISTS (SELECT FROM due_to_switch WHERE $1::text[] IS NULL OR rule = ANY($1));

-- name: lock_nodes
-- Locks one node, or with null all of them.
SELECT id, attributes, retired, coalesce(client_level, 1) AS client_level FROM nodes WHERE $1::text IS NULL OR id = $1
ORDER BY id FOR NO KEY UPDATE;

-- name: enrolled_ships
SELECT id, attributes, client_level FROM nodes WHERE token_hash IS NOT NULL AND NOT retired ORDER BY id;

-- name: set_client_level
UPDATE nodes SET client_level = $2 WHERE id = $1;

-- name: versions_on_node
SELECT rule, version, state = 'active' AS active FROM assignments WHERE node = $1 AND (wanted OR state = 'active')
ORDER BY id DESC;

-- name: drop_withheld
DELETE FROM withheld WHERE $1::text IS NULL OR node = $1;

-- name: add_withheld
INSERT INTO withheld (node, rule, version, features, problems) VALUES ($1, $2, $3, $4, $5);

-- name: wanted_assignments
SELECT id, node, rule, version, bindings, parents, state, state = 'refused' AND NOT EXISTS (
  SELECT FROM assignments other WHERE (other.node, other.rule, other.state) = (a.node, a.rule, 'active')
) AS never_ran
FROM assignments a WHERE wanted AND ($1::text IS NULL OR node = $1);

-- name: withdraw
-- An active assignment stays active until its node reports that it has stopped it.
UPDATE assignments SET wanted = false, state = CASE WHEN state = 'active' THEN state ELSE 'ended' END
WHERE id = ANY($1);

-- name: clear_refusals
UPDATE assignments SET state = 'waiting', problems = '[]' WHERE id = ANY($1);

-- name: add_assignments
INSERT INTO assignments (node, rule, version, bindings, parents, level)
SELECT * FROM jsonb_to_recordset($1) AS new (node text, rule text, version integer, bindings jsonb, parents jsonb, level integer)
RETURNING id, node, rule, version, bindings, parents;

-- name: raise_revisions
UPDATE nodes SET rules_revision = rules_revision + 1 WHERE id = ANY($1);

-- name: offered_ids
-- A client that was rolled back has skipped the assignments that it could not read. It is sent those again for as long
-- as commands need them.
SELECT rules_revision, ARRAY(SELECT id FROM assignments WHERE node = $1 AND wanted ORDER BY id) AS wanted,
  ARRAY(
    SELECT id FROM assignments a JOIN rule_versions v USING (rule, version)
    WHERE node = $1 AND level <= $3 AND (
      id > $2 AND (
        wanted OR v.definition->>'direction' <> 'up' OR id IN (SELECT assignment FROM members WHERE node = $1)
      ) OR level > 1 AND state = 'ended' AND id IN (SELECT assignment FROM awaited_assignments WHERE node = $1)
    )
  ) AS unknown
FROM nodes WHERE id = $1;

-- name: save_answer
-- Sets the state of each assignment from a RulesAnswer ($2). A refusal counts only if it answers the current revision ($3).
UPDATE assignments a SET
  state = CASE
    WHEN $2::jsonb->'active' ? a.id::text THEN 'active'
    WHEN NOT wanted THEN 'ended'
    WHEN $3 AND $2::jsonb->'refused' ? a.id::text THEN 'refused'
    ELSE 'waiting'
  END,
  problems = CASE WHEN $3 THEN coalesce($2::jsonb->'refused'->a.id::text, '[]') ELSE '[]' END,
  blocked = $2::jsonb->'blocked'->>a.id::text,
  warnings = nullif($2::jsonb->'warnings'->a.id::text, '[]'),
  start_position = coalesce($2::jsonb->'active'->>a.id::text, start_position)
WHERE node = $1 AND (state <> 'ended' OR $2::jsonb->'active' ? a.id::text);

-- name: rollout
-- One row for each rule and node. A rule that is no longer wanted is listed until the node has stopped it.
SELECT node, rule, r.version AS wanted_version, a.version AS active_version, a.start_position,
  coalesce(r.state, 'waiting') AS state, coalesce(r.problems, '[]') AS problems,
  coalesce(r.features, '[]') AS needs_newer_client, n.report->>'client_version' AS client_version,
  is_online(n.last_seen, n.token_hash, $2) AS online,
  n.token_hash IS NOT NULL AS enrolled, n.revoked, n.last_seen, now() AS now,
  n.report->'capture'->>'reason' AS capture_reason, coalesce(a.warnings, '[]') AS warnings
FROM (SELECT * FROM rollouts WHERE rule = ANY($1)) r
FULL JOIN (
  SELECT node, rule, max(version) AS version, max(start_position) AS start_position,
    (array_agg(warnings ORDER BY id DESC))[1] AS warnings
  FROM assignments
  WHERE rule = ANY($1) AND state = 'active' GROUP BY node, rule
) a USING (node, rule)
JOIN nodes n ON n.id = node
WHERE NOT n.revoked AND ($3::text IS NULL OR node > $3) AND NOT ($5 AND coalesce(r.state, '') = 'active')
ORDER BY rule, node LIMIT $4;

-- name: rollout_counts
SELECT state, count(*) AS nodes FROM rollouts JOIN nodes n ON n.id = node WHERE rule = $1 AND NOT revoked GROUP BY state;

-- name: later_assignment_id
SELECT max(id) FROM assignments WHERE node = $1 AND rule = $2 AND id > $3 AND (state = 'active' OR state <> 'ended' AND NOT $4);

-- name: scheduled_rules
SELECT rule, definition->>'verify_every' AS every FROM published JOIN rule_versions USING (rule, version)
WHERE definition->>'verify_every' IS DISTINCT FROM 'never';

-- name: due_to_verify
-- The nodes on which the rule is due for a verification. Each node has a moment of its own in every period, so that a
-- fleet that was loaded together is not verified together. A node is due once that moment has passed, and half a period
-- has passed since the last comparison, or else since the version was stored.
SELECT node FROM runnable r JOIN nodes n ON n.id = r.node, extract(epoch FROM $2::interval) AS period, LATERAL (
  SELECT coalesce(
    (SELECT max(finished_at) FROM snapshots s WHERE (s.rule, s.node) = (r.rule, r.node) AND purpose NOT IN ('resend', 'slide')),
    (SELECT v.created_at FROM assignments a JOIN rule_versions v USING (rule, version) WHERE a.id = r.id)
  ) AS at, period * (hashtext(r.node || '/' || r.rule) & 65535) / 65536 AS phase
) last
WHERE rule = $1 AND NOT n.revoked
  AND floor((extract(epoch FROM now()) + phase) / period) > floor((extract(epoch FROM last.at) + period / 2 + phase) / period)
  AND NOT EXISTS (SELECT FROM snapshots s WHERE (s.rule, s.node) = (r.rule, r.node) AND finished_at IS NULL AND since <= r.id);

-- name: windowed_rules
SELECT rule, definition->'dataset_window' AS dataset_window FROM published JOIN rule_versions USING (rule, version)
WHERE definition ? 'dataset_window';

-- name: due_to_slide
-- The nodes on which no load or slide of the rule is under way, or has finished within the period.
SELECT node FROM runnable r JOIN nodes n ON n.id = r.node WHERE rule = $1 AND NOT n.revoked AND NOT EXISTS (
  SELECT FROM snapshots s WHERE (s.rule, s.node) = (r.rule, r.node) AND purpose IN ('load', 'slide')
    AND (finished_at IS NULL AND since <= r.id OR finished_at > now() - $2::interval)
);

-- name: list_snapshots
-- A filter that is null selects all. $6 leaves out only the snapshots that finished before that time.
SELECT s.*, a.version, is_online(n.last_seen, n.token_hash, $1) AS online,
  n.paused, n.settings, CASE WHEN finished_at IS NULL THEN v.definition END AS definition
FROM snapshots s JOIN nodes n ON n.id = s.node JOIN assignments a ON a.id = coalesce(s.assignment, s.since)
JOIN rule_versions v ON (v.rule, v.version) = (a.rule, a.version)
WHERE ($2::bigint[] IS NULL OR s.id = ANY($2)) AND ($3::text IS NULL OR s.node = $3)
  AND ($4::text[] IS NULL OR s.rule = ANY($4)) AND ($5::text IS NULL OR purpose = $5)
  AND ($6::timestamptz IS NULL OR finished_at IS NULL OR finished_at >= $6) AND ($7::bigint IS NULL OR s.id < $7)
ORDER BY s.id DESC LIMIT $8;

-- name: list_differences
SELECT id, key, mismatch, mended AS repaired FROM differences WHERE snapshot = $1 AND id > $3 ORDER BY id LIMIT $2;

-- name: list_replaced
SELECT id, assignment, key, deleted, columns, held AS target_values FROM replaced_values
WHERE snapshot = $1 AND id > $3 ORDER BY id LIMIT $2;
