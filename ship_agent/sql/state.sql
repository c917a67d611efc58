-- name: get_fact
SELECT body FROM facts WHERE name = ?;

-- name: put_fact
INSERT OR REPLACE INTO facts VALUES (?, ?);

-- name: get_assignment
SELECT body FROM assignments WHERE id = ?;

-- name: put_assignment
INSERT OR IGNORE INTO assignments VALUES (?, ?);

-- name: last_assignment
SELECT coalesce(max(id), 0) FROM assignments;

-- name: append_segment
INSERT INTO outbox VALUES (?, ?, ?, ?, ?);

-- name: mark_boundary
UPDATE outbox SET boundary = last_seq WHERE last_seq = ?;

-- name: segments
SELECT boundary, body FROM outbox WHERE last_seq > ? AND last_seq <= ? ORDER BY last_seq;

-- name: finish_segments
DELETE FROM outbox WHERE last_seq <= ? RETURNING tally;

-- name: oldest_queue_offset
SELECT queue_offset FROM outbox ORDER BY last_seq LIMIT 1;

-- name: add_to_backlog
INSERT INTO backlogs VALUES (?, ?, ?, ?) ON CONFLICT (rule) DO UPDATE SET
  captured = captured + excluded.captured,
  pending_events = pending_events + excluded.pending_events,
  pending_bytes = pending_bytes + excluded.pending_bytes;

-- name: backlogs
SELECT rule, captured, pending_events, pending_bytes FROM backlogs;

-- name: has_stale
SELECT 1 FROM stale WHERE rule = ? LIMIT 1;

-- name: put_stale
INSERT OR REPLACE INTO stale VALUES (?, ?, ?);

-- name: take_stale
DELETE FROM stale WHERE rule = ? AND key = ? RETURNING baseline;

-- name: put_rejection
INSERT OR IGNORE INTO rejections VALUES (?, ?, ?);

-- name: forget_old_rejections
DELETE FROM rejections WHERE seq NOT IN (SELECT seq FROM rejections ORDER BY seq DESC LIMIT 10);

-- name: rejections
SELECT seq, rule, reason FROM rejections ORDER BY seq;

-- name: put_commands
INSERT OR REPLACE INTO mailbox VALUES (?, ?, ?, ?, ?, ?, ?, ?);

-- name: command_batches
SELECT boundary, size_bytes FROM mailbox WHERE stream = ? ORDER BY last_seq;

-- name: command_bodies
SELECT body FROM mailbox WHERE stream = ? AND first_seq <= ? ORDER BY last_seq;

-- name: drop_commands
DELETE FROM mailbox WHERE stream = ? AND last_seq <= ?;

-- name: oldest_commands
SELECT first_seq, assignment FROM mailbox WHERE stream = ? ORDER BY last_seq LIMIT 1;

-- name: count_commands
SELECT stream, sum(commands) FROM mailbox GROUP BY stream;

-- name: put_own_write
INSERT OR REPLACE INTO own_writes VALUES (?, ?, ?);

-- name: own_write
SELECT seq FROM own_writes WHERE key = ?;

-- name: has_own_writes
SELECT 1 FROM own_writes LIMIT 1;

-- name: forget_own_writes
DELETE FROM own_writes WHERE rule = ? AND seq <= ?;

-- name: put_ask
INSERT OR IGNORE INTO asks VALUES (?, ?);

-- name: asks
SELECT body FROM asks ORDER BY number LIMIT 50;

-- name: drop_ask
DELETE FROM asks WHERE number = ?;
