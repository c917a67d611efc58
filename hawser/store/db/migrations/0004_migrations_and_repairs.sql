-- See hawser/core/rules/renames.py.
ALTER TABLE shore ADD renames jsonb NOT NULL DEFAULT '{}';

-- For a resend: the digests of the rows that the rejected changes were made on. An empty one stands for no row.
ALTER TABLE sought ADD baselines bytea[] NOT NULL DEFAULT '{}';

-- The columns in which a row differs, and the target's values in them as MessagePack, which may be encrypted.
ALTER TABLE differences ADD columns text[], ADD held bytea;
-- The row is not the snapshot's to replace, and is sent as a conflict.
ALTER TABLE differences ADD disputed boolean NOT NULL DEFAULT false;

-- What a repair, a resend or a catch-up has set out to replace or to delete on its target.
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
