-- name: add_node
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
SELECT paused FROM nodes WHERE id = $1 FOR NO KEY UPDATE;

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
SELECT id FROM nodes WHERE ($1::text IS NULL OR id > $1) AND ($3 OR NOT revoked) ORDER BY id LIMIT $2;

-- name: has_node
SELECT EXISTS (SELECT FROM nodes WHERE id = $1);

-- name: enrolling
-- By a code; by the token of a ship that is to recover; or again, since the answer was lost.
SELECT id, epoch, state_id, token_hash, fault, report->'markers' AS markers FROM nodes
WHERE code_hash = $1 AND code_expires_at > now()
  OR $2 IN (token_hash, next_token_hash) AND recovering = 'yes'
  OR (token_hash, state_id) = ($3, $4)
FOR NO KEY UPDATE;

-- name: enrol
UPDATE nodes SET token_hash = $2, next_token_hash = NULL, code_hash = NULL, state_id = $3, epoch = $4, revoked = false
WHERE id = $1;

-- name: drop_pieces
DELETE FROM pieces WHERE node = $1;

-- name: has_inbox
SELECT EXISTS (SELECT FROM streams WHERE node = $1 AND received > settled);

-- name: start_epoch
-- The ship gets again the commands that it had not answered.
WITH forget_flows AS (DELETE FROM flows WHERE node = $1 AND direction = 'up'),
  forget_report AS (UPDATE nodes SET report = NULL, stamp = '{}', fault = NULL, recovering = NULL WHERE id = $1),
  forget_parcels AS (DELETE FROM parcels WHERE node = $1),
  forget_expiries AS (UPDATE expiries SET finished = true WHERE node = $1 AND direction = 'up'),
  send_again AS (UPDATE flows SET sent = through WHERE node = $1 AND direction = 'down'),
  forget_spared AS (
    DELETE FROM spared s USING flows f
    WHERE (s.node, s.epoch) = ($1, 0) AND (f.node, f.rule, f.direction) = ($1, s.rule, 'down') AND first_seq > f.through
  ),
  start_over AS (
    UPDATE assignments SET state = CASE WHEN wanted THEN 'waiting' ELSE 'ended' END, blocked = NULL WHERE node = $1
  )
INSERT INTO streams (node, epoch, name) VALUES ($1, $2, 'main');

-- name: authenticate
SELECT id AS node, epoch, stamp, fault, client_level, token_hash <> $1 AS first_use FROM nodes
WHERE token_hash = $1 OR next_token_hash = $1;

-- name: finish_rotation
UPDATE nodes SET token_hash = next_token_hash, next_token_hash = NULL, rotate = false
WHERE next_token_hash = $1;

-- name: offer_token
UPDATE nodes SET next_token_hash = $2 WHERE id = $1 AND token_hash IS NOT NULL;

-- name: save_report
UPDATE nodes SET reported_at = now(), last_seen = now(), stamp = $4,
  report = CASE WHEN $3 THEN jsonb_set($2, '{capture,notices}', coalesce(report #> '{capture,notices}', '[]')) ELSE $2 END
WHERE id = $1
RETURNING rules_revision, EXISTS (SELECT FROM alerts WHERE node = $1 AND cleared_at IS NULL) AS has_alerts;

-- name: mark_seen
UPDATE nodes SET last_seen = now() WHERE id = $1 AND report IS NOT NULL AND last_seen < now() - interval '10 seconds';

-- name: save_backlogs
INSERT INTO flows (node, direction, rule, backlog) SELECT $1, 'up', * FROM jsonb_each($2) AS b (rule, backlog)
WHERE EXISTS (SELECT FROM assignments a WHERE a.node = $1 AND a.rule = b.rule)
ON CONFLICT (node, rule, direction) DO UPDATE SET backlog = excluded.backlog;

-- name: news
SELECT rules_revision, governance, barrier, rotate, token_hash IS NULL AS revoked, f.results, f.rejected,
  (settings->>'down_limit')::bigint AS down_limit,
  EXISTS (SELECT FROM snapshots WHERE node = $1 AND finished_at IS NULL) AS has_snapshots
FROM nodes, (
  SELECT coalesce(max(revision), 0) AS results, coalesce(sum(rejected), 0)::bigint AS rejected
  FROM flows WHERE node = $1 AND direction = 'up'
) f
WHERE id = $1;

-- name: results_since
SELECT u.rule, least(u.through, (SELECT min(seq) - 1 FROM fetching e WHERE (e.node, e.epoch, e.rule) = ($1, $2, u.rule))) AS through,
  u.merged + coalesce(d.merged, 0) AS merged, u.expired + coalesce(d.expired, 0) AS expired
FROM flows u LEFT JOIN flows d ON (d.node, d.rule, d.direction) = (u.node, u.rule, 'down')
WHERE u.node = $1 AND u.direction = 'up' AND u.revision > $3;

-- name: latest_rejections
SELECT seq, rule, reason FROM exceptions WHERE node = $1 AND epoch = $2 AND result = 'REJECTED' ORDER BY seq DESC LIMIT $3;

-- name: raise_barriers
UPDATE nodes SET barrier = barrier + 1
WHERE id IN (
  SELECT id FROM nodes n WHERE ($1::text IS NULL OR id = $1) AND token_hash IS NOT NULL
    AND EXISTS (SELECT FROM assignments a WHERE a.node = n.id)
  ORDER BY id FOR NO KEY UPDATE
)
RETURNING id, barrier;
