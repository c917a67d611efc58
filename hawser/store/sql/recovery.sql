-- name: lock_lineage
SELECT stamp, fault, recovering, retired, epoch FROM nodes WHERE id = $1 FOR NO KEY UPDATE;

-- name: set_fault
UPDATE nodes SET fault = $2, recovering = $3, last_seen = now() WHERE id = $1;

-- name: mark_forgotten
UPDATE nodes SET fault = 'forgotten' WHERE id = $1;

-- name: said_to_ship
SELECT f.*, rules_revision, governance, barrier FROM nodes, (
  SELECT coalesce(max(revision) FILTER (WHERE direction = 'up'), 0),
    coalesce(sum(sent) FILTER (WHERE direction = 'up'), 0)::bigint, coalesce(sum(sent) FILTER (WHERE direction = 'down'), 0)::bigint
  FROM flows WHERE node = $1
) f
WHERE id = $1 AND epoch = $2;

-- name: may_start_epoch
-- The comparisons that follow need the shore's intake.
SELECT NOT EXISTS (SELECT FROM streams WHERE node = $1 AND received > settled) AND (cursor->>'pulse')::bigint > 0 FROM shore;

-- name: recover
-- News of its governance makes an idle ship report at once.
UPDATE nodes SET recovering = 'yes', code_hash = $2, code_expires_at = now() + $3::interval, governance = governance + 1
WHERE id = $1 RETURNING code_expires_at, token_hash IS NOT NULL AS by_itself;

-- name: shore_for_update
SELECT FROM shore FOR UPDATE;

-- name: current_streams
SELECT node, s.epoch, name, received, settled FROM streams s JOIN nodes n ON (n.id, n.epoch) = (s.node, s.epoch);

-- name: restart_shore
-- Its rules start again at a new marker, with their tables as they then are.
WITH stopped AS (DELETE FROM emitting), skipped AS (DELETE FROM unread_letters)
UPDATE shore SET cursor = $1, moves = moves + 1, staged = NULL, state = 'starting', reason = NULL;

-- name: skip_ids
SELECT setval(oid, nextval(oid) + $1) FROM pg_class WHERE relkind = 'S' AND relnamespace = 'public'::regnamespace;

-- name: forget_stream
WITH dropped AS (DELETE FROM inbox WHERE (node, epoch, stream) = ($1, $2, $3)),
  forgotten AS (UPDATE nodes SET fault = 'forgotten' WHERE id = $1)
UPDATE streams SET settled = received, failures = 0 WHERE (node, epoch, name) = ($1, $2, $3);

-- name: expect_forgotten
UPDATE nodes SET recovering = coalesce(recovering, 'if_forgotten') WHERE NOT retired AND epoch > 0 RETURNING id;

-- name: retire_node
-- No command waits for it any more. $2 counts those that it will not get, by rule.
WITH passed AS (UPDATE deliveries SET checkpoint = 4611686018427387903 WHERE node = $1),
  parcels AS (DELETE FROM parcels WHERE node = $1),
  pieces AS (DELETE FROM pieces WHERE node = $1),
  expiries AS (UPDATE expiries SET finished = true WHERE node = $1),
  changes AS (UPDATE flows SET backlog = '{}' WHERE node = $1 AND direction = 'up'),
  commands AS (
    INSERT INTO flows AS f (node, direction, rule, expired) SELECT $1, 'down', key, value::bigint FROM jsonb_each_text($2)
    ON CONFLICT (node, rule, direction) DO UPDATE SET expired = f.expired + excluded.expired
  )
UPDATE nodes SET retired = true, paused = false, fault = NULL, recovering = NULL, report = NULL WHERE id = $1;

-- name: end_assignments
UPDATE assignments SET state = 'ended' WHERE node = $1;
