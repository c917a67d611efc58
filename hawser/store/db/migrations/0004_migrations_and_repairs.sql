-- The columns that have been renamed on the shore. See hawser/core/rules/renames.py.
ALTER TABLE shore ADD renames jsonb NOT NULL DEFAULT '{}';

-- For a resend: the digests of the rows that the rejected changes were made on. An empty digest means no row.
ALTER TABLE sought ADD baselines bytea[] NOT NULL DEFAULT '{}';

-- The columns in which a row differs, and the target's values in them as MessagePack, which may be encrypted.
ALTER TABLE differences ADD columns text[], ADD held bytea;
-- Whether the snapshot may not replace the row, and sends it as a conflict instead.
ALTER TABLE differences ADD disputed boolean NOT NULL DEFAULT false;

-- The target's values (`held`) that a repair, a resend or a catch-up has decided to replace or delete.
CREATE TABLE replaced_values (
  id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  snapshot bigint NOT NULL REFERENCES snapshots ON DELETE CASCADE,
  assignment bigint NOT NULL,
  key bytea NOT NULL,
  deleted boolean NOT NULL,
  columns text[] NOT NULL,
  held bytea NOT NULL
);
CREATE INDEX ON replaced_values (snapshot, id);
