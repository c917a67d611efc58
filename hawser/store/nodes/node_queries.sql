-- name: node_config
-- The column `governance` is the config's revision.
SELECT governance AS revision, settings, paused FROM nodes WHERE id = $1;

-- name: add_settings
-- Makes these the node's settings, and returns the number of their new version.
WITH node AS (
  UPDATE nodes SET settings = $2, settings_version = settings_version + 1, governance = governance + 1
  WHERE id = $1 RETURNING settings_version
)
INSERT INTO node_settings (node, version, settings, previous, author) SELECT $1, settings_version, $2, $3, $4 FROM node
RETURNING version;

-- name: settings_versions
SELECT version, settings, previous, author, created_at FROM node_settings
WHERE node = $1 AND version > $2::bigint ORDER BY version LIMIT $3;

-- name: set_paused
-- Returns a row only if that changes anything.
UPDATE nodes SET paused = $2, governance = governance + 1 WHERE id = $1 AND paused <> $2 RETURNING id;

-- name: usage
-- The stored row with an empty rule is the day's total. It is returned less the rules' bytes, with a null rule.
WITH sums AS (
  SELECT day, node, rule, sum(up) AS up, sum(down) AS down FROM usage
  WHERE ($1::text IS NULL OR node = $1) AND day BETWEEN $3 AND $4 AND (day, node) >= ($5, $6) GROUP BY day, node, rule
), parts AS (
  SELECT day, node, rule,
    greatest(0, CASE rule WHEN '' THEN 2 * up - sum(up) OVER whole ELSE up END)::bigint AS bytes_up,
    greatest(0, CASE rule WHEN '' THEN 2 * down - sum(down) OVER whole ELSE down END)::bigint AS bytes_down
  FROM sums WINDOW whole AS (PARTITION BY day, node)
)
SELECT day, node, nullif(rule, '') AS rule, bytes_up, bytes_down FROM parts p
WHERE ($2::text IS NULL OR p.rule = $2) AND (day, node, p.rule) > ($5, $6, $7) ORDER BY day, node, p.rule LIMIT $8;

-- name: add_node
-- A node that exists gets a new code. Returns no row if it has a token or is retired.
INSERT INTO nodes (id, attributes, code_hash, code_expires_at) VALUES ($1, $2, $3, now() + $4::interval)
ON CONFLICT (id) DO UPDATE SET
  attributes = nodes.attributes || excluded.attributes,
  code_hash = excluded.code_hash,
  code_expires_at = excluded.code_expires_at
WHERE nodes.token_hash IS NULL AND NOT nodes.retired
RETURNING code_expires_at;

-- name: add_delivery
INSERT INTO deliveries (node) VALUES ($1) ON CONFLICT DO NOTHING;

-- name: lock_node
-- Returns whether the node is paused.
SELECT paused FROM nodes WHERE id = $1 FOR NO KEY UPDATE;

-- name: lock_named_nodes
SELECT FROM nodes WHERE id = ANY($1) ORDER BY id FOR NO KEY UPDATE;

-- name: set_attributes
-- Merges the attributes into the node's own. A null removes one.
UPDATE nodes SET attributes = jsonb_strip_nulls(attributes || $2) WHERE id = $1 RETURNING id;

-- name: request_rotation
UPDATE nodes SET rotate = true WHERE id = $1 RETURNING id;

-- name: revoke
UPDATE nodes SET revoked = true, rotate = false, token_hash = NULL, next_token_hash = NULL, code_hash = NULL
WHERE id = $1 RETURNING id;

-- name: node_ids
SELECT id FROM nodes WHERE ($1::text IS NULL OR id > $1) AND ($3 OR NOT revoked) ORDER BY id LIMIT $2;

-- name: has_node
SELECT EXISTS (SELECT FROM nodes WHERE id = $1);

-- name: lock_enrolling_node
-- Finds the node by its one-time code, by its old token if it is to recover, or by its new token and state if the
-- ship is repeating an enrolment whose response was lost.
SELECT id, epoch, state_id, token_hash, fault, report->'markers' AS markers FROM nodes
WHERE code_hash = $1 AND code_expires_at > now()
  OR $2 IN (token_hash, next_token_hash) AND recovering = 'yes'
  OR (token_hash, state_id) = ($3, $4)
FOR NO KEY UPDATE;

-- name: enrol
UPDATE nodes SET token_hash = $2, next_token_hash = NULL, code_hash = NULL, state_id = $3, epoch = $4, revoked = false
WHERE id = $1;

-- name: drop_fragments
-- Deletes the fragments and batches that the ship has sent and that are not in the inbox yet.
DELETE FROM pieces WHERE node = $1;

-- name: has_inbox
-- Whether the node's inbox has changes with no result yet.
SELECT EXISTS (SELECT FROM streams WHERE node = $1 AND received > settled);

-- name: start_epoch
-- Forgets what belonged to the ship's old state. The ship gets its rules again, and the commands it had not answered.
WITH forget_flows AS (DELETE FROM flows WHERE node = $1 AND direction = 'up'),
  forget_heartbeat AS (UPDATE nodes SET report = NULL, stamp = '{}', fault = NULL, recovering = NULL WHERE id = $1),
  forget_batches AS (DELETE FROM parcels WHERE node = $1),
  forget_expiries AS (UPDATE expiries SET finished = true WHERE node = $1 AND direction = 'up'),
  send_again AS (UPDATE flows SET sent = through WHERE node = $1 AND direction = 'down'),
  forget_skipped AS (
    DELETE FROM spared s USING flows f
    WHERE (s.node, s.epoch) = ($1, 0) AND (f.node, f.rule, f.direction) = ($1, s.rule, 'down') AND first_seq > f.through
  ),
  start_over AS (
    UPDATE assignments SET state = CASE WHEN wanted THEN 'waiting' ELSE 'ended' END, blocked = NULL WHERE node = $1
  )
INSERT INTO streams (node, epoch, name) VALUES ($1, $2, 'main');

-- name: token_owner
SELECT id AS node, epoch, stamp AS heartbeat_number, fault, client_level, token_hash <> $1 AS is_next_token FROM nodes
WHERE token_hash = $1 OR next_token_hash = $1;

-- name: finish_rotation
UPDATE nodes SET token_hash = next_token_hash, next_token_hash = NULL, rotate = false
WHERE next_token_hash = $1;

-- name: set_next_token
UPDATE nodes SET next_token_hash = $2 WHERE id = $1 AND token_hash IS NOT NULL;

-- name: lock_recovery_state
SELECT stamp, fault, recovering, retired, epoch FROM nodes WHERE id = $1 FOR NO KEY UPDATE;
