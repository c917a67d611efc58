-- name: add_first_person
INSERT INTO people (name, token_hash) SELECT $1, $2 WHERE NOT EXISTS (SELECT FROM people) RETURNING name;

-- name: reset_person
INSERT INTO people (name, token_hash) VALUES ($1, $2)
ON CONFLICT (name) DO UPDATE SET token_hash = excluded.token_hash RETURNING name;

-- name: person
SELECT name FROM people WHERE token_hash = $1;

-- name: add_node
INSERT INTO nodes (id, attributes, code_hash, code_expires_at) VALUES ($1, $2, $3, now() + $4::interval)
ON CONFLICT (id) DO UPDATE SET
  attributes = nodes.attributes || excluded.attributes,
  code_hash = excluded.code_hash,
  code_expires_at = excluded.code_expires_at
WHERE nodes.token_hash IS NULL
RETURNING code_expires_at;

-- name: add_delivery
INSERT INTO deliveries (node) VALUES ($1) ON CONFLICT DO NOTHING;

-- name: lock_node
SELECT epoch FROM nodes WHERE id = $1 FOR NO KEY UPDATE;

-- name: lock_named_nodes
SELECT FROM nodes WHERE id = ANY($1) ORDER BY id FOR NO KEY UPDATE;

-- name: set_attributes
UPDATE nodes SET attributes = jsonb_strip_nulls(attributes || $2) WHERE id = $1 RETURNING id;

-- name: ask_rotation
UPDATE nodes SET rotate = true WHERE id = $1 RETURNING id;

-- name: revoke
UPDATE nodes SET revoked = true, rotate = false, token_hash = NULL, next_token_hash = NULL, code_hash = NULL
WHERE id = $1 RETURNING id;

-- name: node_ids
SELECT id FROM nodes ORDER BY id;

-- name: enrolling
SELECT id, epoch, state_id, token_hash FROM nodes
WHERE code_hash = $1 AND (code_expires_at > now() OR token_hash IS NOT NULL) FOR NO KEY UPDATE;

-- name: enrol
UPDATE nodes SET token_hash = $2, state_id = $3, epoch = $4, revoked = false WHERE id = $1;

-- name: drop_unacknowledged
DELETE FROM inbox i USING streams s
WHERE s.node = $1 AND s.name = 'main' AND (i.node, i.epoch, i.stream) = (s.node, s.epoch, s.name)
  AND i.last_seq > s.received;

-- name: close_streams
UPDATE streams SET ready = received WHERE node = $1 RETURNING ready > settled;

-- name: start_epoch
WITH forget_flows AS (DELETE FROM flows WHERE node = $1 AND direction = 'up'),
  forget_report AS (UPDATE nodes SET report = NULL WHERE id = $1),
  start_over AS (
    UPDATE assignments SET state = CASE WHEN wanted THEN 'waiting' ELSE 'ended' END, blocked = NULL WHERE node = $1
  )
INSERT INTO streams (node, epoch, name) VALUES ($1, $2, 'main');

-- name: authenticate
SELECT id, epoch, token_hash <> $1 AS first_use FROM nodes WHERE token_hash = $1 OR next_token_hash = $1;

-- name: finish_rotation
UPDATE nodes SET token_hash = next_token_hash, next_token_hash = NULL, code_hash = NULL, rotate = false
WHERE next_token_hash = $1;

-- name: offer_token
UPDATE nodes SET next_token_hash = $2 WHERE id = $1 AND token_hash IS NOT NULL;

-- name: save_report
UPDATE nodes SET report = $2, reported_at = now(), last_seen = now() WHERE id = $1 RETURNING rules_revision;

-- name: save_backlogs
INSERT INTO flows (node, direction, rule, captured, change_bytes)
SELECT $1, 'up', * FROM unnest($2::text[], $3::bigint[], $4::float8[]) AS b (rule, captured, change_bytes)
WHERE EXISTS (SELECT FROM assignments a WHERE a.node = $1 AND a.rule = b.rule)
ON CONFLICT (node, rule, direction) DO UPDATE SET
  captured = excluded.captured,
  change_bytes = coalesce(nullif(excluded.change_bytes, 0), flows.change_bytes);

-- name: news
SELECT rules_revision, barrier, rotate, checkpoint, token_hash IS NULL AS revoked,
  EXISTS (SELECT FROM snapshots WHERE node = $1 AND finished_at IS NULL) AS has_snapshots
FROM nodes n JOIN checkpoints c ON (c.node, c.epoch) = (n.id, n.epoch) WHERE n.id = $1;

-- name: rejections_between
SELECT seq, rule, reason FROM exceptions
WHERE node = $1 AND epoch = $2 AND seq > $3 AND seq <= $4 AND result = 'REJECTED'
ORDER BY seq LIMIT $5;

-- name: raise_barriers
UPDATE nodes SET barrier = barrier + 1
WHERE id IN (
  SELECT id FROM nodes n WHERE ($1::text IS NULL OR id = $1) AND token_hash IS NOT NULL
    AND EXISTS (SELECT FROM assignments a WHERE a.node = n.id)
  ORDER BY id FOR NO KEY UPDATE
)
RETURNING id, barrier;
