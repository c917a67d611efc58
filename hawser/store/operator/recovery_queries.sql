-- name: restore_seen
-- A gap may have lost the shore's progress through the ships' changes. This restores it from the results, at seq $1.
INSERT INTO seen SELECT node, epoch, rule, $1, through FROM flows f JOIN nodes n ON n.id = f.node
WHERE direction = 'up' AND through > 0 AND EXISTS (
  SELECT FROM assignments a JOIN rule_versions v USING (rule, version)
  WHERE (a.node, a.rule) = (f.node, f.rule) AND a.state <> 'ended' AND v.definition->>'direction' = 'both'
)
ON CONFLICT (node, epoch, rule, shore_seq) DO UPDATE SET ship_seq = greatest(seen.ship_seq, excluded.ship_seq);

-- name: clear_store_went_back
UPDATE store_clock SET went_back = false;

-- name: set_fault
UPDATE nodes SET fault = $2, recovering = $3, last_seen = now() WHERE id = $1;

-- name: mark_forgotten
UPDATE nodes SET fault = 'forgotten' WHERE id = $1;

-- name: progress_sent_to_ship
-- Returns no row if the node is no longer in epoch $2.
SELECT f.results, f.received, f.commands, rules_revision, governance AS config_revision, barrier FROM nodes, (
  SELECT coalesce(max(revision) FILTER (WHERE direction = 'up'), 0) AS results,
    coalesce(sum(sent) FILTER (WHERE direction = 'up'), 0)::bigint AS received,
    coalesce(sum(sent) FILTER (WHERE direction = 'down'), 0)::bigint AS commands
  FROM flows WHERE node = $1
) f
WHERE id = $1 AND epoch = $2;

-- name: may_start_epoch
-- The node's inbox must be empty. The shore's intake must have started, because the healing that follows needs it.
SELECT NOT EXISTS (SELECT FROM streams WHERE node = $1 AND received > settled) AND (cursor->>'pulse')::bigint > 0 FROM shore;

-- name: order_recovery
-- The new revision of its node config makes an idle ship send a heartbeat at once.
UPDATE nodes SET recovering = 'yes', code_hash = $2, code_expires_at = now() + $3::interval, governance = governance + 1
WHERE id = $1 RETURNING code_expires_at, token_hash IS NOT NULL AS by_itself;

-- name: lock_shore_cursor
SELECT FROM shore FOR UPDATE;

-- name: current_streams
SELECT node, s.epoch, name, received, settled FROM streams s JOIN nodes n ON (n.id, n.epoch) = (s.node, s.epoch);

-- name: restart_shore
-- The shore's rules start again at a new marker, with their tables as they are at that marker.
WITH stopped AS (DELETE FROM emitting), skipped AS (DELETE FROM unread_letters)
UPDATE shore SET cursor = $1, moves = moves + 1, staged = NULL, state = 'starting', reason = NULL;

-- name: skip_ids
-- Advances every sequence by $1.
SELECT setval(oid, nextval(oid) + $1) FROM pg_class WHERE relkind = 'S' AND relnamespace = 'public'::regnamespace;

-- name: forget_stream
-- Empties a stream in which MySQL has applied more than PostgreSQL has received, and records the fault on its node.
WITH dropped AS (DELETE FROM inbox WHERE (node, epoch, stream) = ($1, $2, $3)),
  forgotten AS (UPDATE nodes SET fault = 'forgotten' WHERE id = $1)
UPDATE streams SET settled = received, failures = 0 WHERE (node, epoch, name) = ($1, $2, $3);

-- name: recover_nodes_if_forgotten
-- Orders each ship to recover if its next heartbeat shows that the shore has forgotten something.
UPDATE nodes SET recovering = coalesce(recovering, 'if_forgotten') WHERE NOT retired AND epoch > 0 RETURNING id;
