-- name: lock_rules
SELECT pg_advisory_xact_lock(hashtext('hawser rules'));

-- name: latest_versions
SELECT DISTINCT ON (rule) * FROM version_states WHERE $1::text IS NULL OR rule > $1 ORDER BY rule, version DESC LIMIT $2;

-- name: has_rule
SELECT EXISTS (SELECT FROM rule_versions WHERE rule = $1);

-- name: versions_of
SELECT * FROM version_states WHERE rule = $1 ORDER BY version;

-- name: approve
INSERT INTO approvals VALUES ($1, $2, $3) ON CONFLICT DO NOTHING RETURNING true;

-- name: published_versions
SELECT v.* FROM published JOIN rule_versions v USING (rule, version) ORDER BY rule;

-- name: add_version
INSERT INTO rule_versions (rule, version, definition, target, author) VALUES ($1, $2, $3, $4, $5);

-- name: publish
INSERT INTO published VALUES ($1, $2) ON CONFLICT (rule) DO UPDATE SET version = excluded.version;

-- name: retire
DELETE FROM published WHERE rule = $1;

-- name: add_publication
INSERT INTO publications (versions, approver) VALUES ($1, $2) RETURNING id;

-- name: publication
SELECT * FROM publications WHERE id = $1;

-- name: mark_offered
UPDATE publications SET offered = true WHERE id = $1;

-- name: mark_finished
UPDATE publications SET finished = true WHERE id = $1;

-- name: open_publications
SELECT id FROM publications WHERE NOT finished;

-- name: shore_has_switched
SELECT NOT EXISTS (SELECT FROM due_to_switch WHERE $1::text[] IS NULL OR rule = ANY($1));

-- name: lock_nodes
SELECT id, attributes, retired FROM nodes WHERE $1::text IS NULL OR id = $1 ORDER BY id FOR NO KEY UPDATE;

-- name: wanted_assignments
SELECT id, node, rule, version, bindings, state, state = 'refused' AND NOT EXISTS (
  SELECT FROM assignments other WHERE (other.node, other.rule, other.state) = (a.node, a.rule, 'active')
) AS never_ran
FROM assignments a WHERE wanted AND ($1::text IS NULL OR node = $1);

-- name: version
SELECT * FROM rule_versions WHERE (rule, version) = ($1, $2);

-- name: withdraw
UPDATE assignments SET wanted = false, state = CASE WHEN state = 'active' THEN state ELSE 'ended' END
WHERE id = ANY($1);

-- name: ask_again
UPDATE assignments SET state = 'waiting', problems = '[]' WHERE id = ANY($1);

-- name: assign
INSERT INTO assignments (node, rule, version, bindings)
SELECT * FROM jsonb_to_recordset($1) AS new (node text, rule text, version integer, bindings jsonb)
RETURNING id, node, rule, bindings;

-- name: raise_revisions
UPDATE nodes SET rules_revision = rules_revision + 1 WHERE id = ANY($1);

-- name: offer
SELECT rules_revision, ARRAY(SELECT id FROM assignments WHERE node = $1 AND wanted ORDER BY id) AS wanted,
  ARRAY(
    SELECT id FROM assignments a JOIN rule_versions v USING (rule, version)
    WHERE node = $1 AND id > $2 AND (
      wanted OR v.definition->>'direction' <> 'up' OR id IN (SELECT assignment FROM members WHERE node = $1)
    )
  ) AS unknown
FROM nodes WHERE id = $1;

-- name: assignments
SELECT a.id, a.node, a.version, a.bindings, v.definition AS rule, v.target
FROM assignments a JOIN rule_versions v USING (rule, version) WHERE a.id = ANY($1) ORDER BY a.id;

-- name: count_own_assignments
SELECT count(*) FROM assignments WHERE node = $1 AND id = ANY($2);

-- name: save_answer
-- A refusal counts only if it answers the current revision.
UPDATE assignments a SET
  state = CASE
    WHEN $2::jsonb->'active' ? a.id::text THEN 'active'
    WHEN NOT wanted THEN 'ended'
    WHEN $3 AND $2::jsonb->'refused' ? a.id::text THEN 'refused'
    ELSE 'waiting'
  END,
  problems = CASE WHEN $3 THEN coalesce($2::jsonb->'refused'->a.id::text, '[]') ELSE '[]' END,
  blocked = $2::jsonb->'blocked'->>a.id::text,
  start_position = coalesce($2::jsonb->'active'->>a.id::text, start_position)
WHERE node = $1 AND (state <> 'ended' OR $2::jsonb->'active' ? a.id::text);

-- name: rollout
SELECT a.node, a.rule,
  max(a.version) FILTER (WHERE a.wanted) AS wanted_version,
  max(a.version) FILTER (WHERE a.state = 'active') AS active_version,
  coalesce(max(a.state) FILTER (WHERE a.wanted), 'waiting') AS state,
  coalesce(jsonb_agg(a.problems) FILTER (WHERE a.wanted)->0, '[]') AS problems,
  max(a.start_position) FILTER (WHERE a.state = 'active') AS start_position,
  is_online(n.last_seen, n.token_hash, $2) AS online,
  n.token_hash IS NOT NULL AS enrolled, n.revoked, n.last_seen, now() AS now, n.report->'capture'->>'reason' AS trouble
FROM assignments a JOIN nodes n ON n.id = a.node
WHERE a.rule = ANY($1) AND a.state <> 'ended' AND NOT n.revoked AND ($3::text IS NULL OR a.node > $3)
GROUP BY a.node, a.rule, n.id HAVING NOT ($5 AND bool_or(a.wanted AND a.state = 'active'))
ORDER BY a.rule, a.node LIMIT $4;

-- name: rollout_counts
SELECT state, count(*) FROM assignments a JOIN nodes n ON n.id = a.node WHERE rule = $1 AND wanted AND NOT revoked GROUP BY state;
