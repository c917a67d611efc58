-- Creates the records that a fleet has after months. The statements run in this order, and read their sizes from the
-- one row of `scale`.

-- name: nodes
-- One node in twenty has been silent for days. The others count as online for a day, though no ship calls.
INSERT INTO nodes (id, attributes, token_hash, epoch, last_seen, reported_at, report)
SELECT 'ship-' || lpad(n::text, 4, '0'), jsonb_build_object('region', (ARRAY['Pacific', 'Atlantic', '南海'])[1 + n % 3]),
  sha256(uuid_send(gen_random_uuid())), 1, seen, seen,
  '{"client_version": "0.1.0", "capture": {"state": "streaming", "baseline": "established"}}'
FROM scale, generate_series(1, nodes) n,
  LATERAL (SELECT now() + CASE WHEN n % 20 = 3 THEN interval '-3 days' ELSE interval '1 day' END AS seen) last;
INSERT INTO deliveries (node) SELECT id FROM nodes;
UPDATE turns SET at = now() + interval '1 day';

-- name: assignments
-- Under a rule that goes down, all ships are one recipient group. Under a two-way rule, each ship is a group of its own.
INSERT INTO approvals SELECT rule, version, 'admin' FROM rule_versions;
INSERT INTO published SELECT rule, version FROM rule_versions;
INSERT INTO publications (versions, approver, offered, finished)
SELECT jsonb_build_object(rule, version), 'admin', true, true FROM published;
INSERT INTO assignments (node, rule, version, bindings, state)
SELECT id, rule, 1, jsonb_build_object('id', id), CASE WHEN last_seen < now() THEN 'waiting' ELSE 'active' END
FROM published, nodes ORDER BY rule, id;
CREATE TEMPORARY TABLE ways AS
SELECT a.id, node, rule, definition->>'direction' AS way,
  CASE definition->>'direction' WHEN 'both' THEN a.id WHEN 'down' THEN min(a.id) OVER (PARTITION BY rule) END AS audience
FROM assignments a JOIN rule_versions USING (rule, version);
INSERT INTO emitting SELECT id, 'binlog.000001:4:0' FROM ways WHERE way <> 'up';
INSERT INTO members SELECT node, audience, rule, id FROM ways WHERE way <> 'up';
INSERT INTO audiences SELECT DISTINCT audience, 1000, 1000, 0, 0 FROM members;

-- name: flows
INSERT INTO flows (node, rule, direction, backlog, sent, through, applied, last_applied_at, latencies_ms)
SELECT node, rule, direction,
  jsonb_build_object('captured', 1000 + id % 7, 'pending_events', id % 7, 'pending_bytes', id % 7 * 200),
  1e9, 1e9, 1000, now(), ARRAY(SELECT 600 + (id * n) % 900 FROM generate_series(1, 200) n)
FROM ways JOIN (VALUES ('up'), ('down')) w (direction) ON way IN (direction, 'both');

-- name: conflicts
-- The last conflicts, one for every two nodes, await a person.
INSERT INTO conflicts (node, rule, identity, key, key_hash, key_text, spellings, tables, since, barrier, arrived, deferrals,
  assignment, states, evidence, summary, taken, decided_by, reason, closed_at)
SELECT node, rule, sha256(int8send(n)), clash.key, sha256(clash.key), node || ',' || n,
  ARRAY[substr(sha256((node || ',' || n)::bytea), 1, 8)],
  '{}', now(), 0, true, 0, id, ending.*
FROM scale, clash, generate_series(1, closed_conflicts + nodes / 2) n,
  (SELECT *, row_number() OVER (ORDER BY rule, node) - 1 AS rank, count(*) OVER () AS count FROM ways WHERE way = 'both') w,
  LATERAL (
    SELECT '{DETECTED,AWAITING_MANUAL,DECIDED,NOTIFIED,CONFIRMED}'::text[], evidence, 'Settled.', 'ship', 'admin', 'Asked.', now()
    WHERE n <= closed_conflicts
    UNION ALL SELECT '{DETECTED,AWAITING_MANUAL}', evidence, 'Waiting for a person.', NULL, NULL, NULL, NULL
    WHERE n > closed_conflicts
  ) ending
WHERE rank = n % (SELECT count(*) FROM ways WHERE way = 'both') ORDER BY n;

-- name: rejections
-- One run of results in a hundred has a rejection.
INSERT INTO exceptions (node, epoch, seq, rule, result, reason)
SELECT node, 1, first_seq, rule, 'REJECTED', 'the target refused the row: a value does not fit, MySQL error 1406'
FROM results WHERE epoch = 1 AND id % 100 = 1;

-- name: alerts
INSERT INTO alerts (kind, node, message, cleared_at, tell_at)
SELECT 'silent_ship', id, 'Last seen ' || to_char(last_seen, 'YYYY-MM-DD HH24:MI') || ' UTC.',
  CASE WHEN n < 100 OR last_seen > now() THEN now() END, NULL
FROM generate_series(1, 100) n, nodes ORDER BY n;

-- name: audit
-- One entry for each verdict. The trigger chains them.
INSERT INTO audit_drafts (actor, action, node, rule, subject, detail)
SELECT decided_by, 'conflict.decide', node, rule, 'conflict ' || id, 'took ship at revision 1: Asked.'
FROM conflicts WHERE closed_at IS NOT NULL ORDER BY id;

-- name: samples
INSERT INTO samples
SELECT id, at, direction, at + kept, 40 + 30 * sin(extract(epoch FROM at) / 900), extract(epoch FROM at), 700
FROM nodes, (VALUES ('up'), ('down')) w (direction), (
  SELECT DISTINCT ON (at) at, kept FROM (VALUES ('1 hour'::interval, '30 days'::interval), ('5 min', '1 day'), ('30 s', '1 hour')) tier (step, kept),
    generate_series(date_trunc('day', now() - kept), now(), step) at
  WHERE at > now() - kept ORDER BY at, kept DESC
) moments;
