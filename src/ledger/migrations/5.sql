-- Each set of public keys that material has been encrypted to. An instance that can open none of a set does not run.
CREATE TABLE IF NOT EXISTS identity_uploader_keys (
    recipients text[] PRIMARY KEY,
    retired_by text  -- The run of `reencrypt` that is replacing it. Whoever writes with it again clears this.
);

-- If the body is encrypted, the size that it had before.
ALTER TABLE identity_uploader_held ADD IF NOT EXISTS plain_size integer;

ALTER TABLE identity_uploader_owed ADD IF NOT EXISTS owed_at timestamptz NOT NULL DEFAULT now();

-- Each role gets the rights that it has to the ledger, so an upgrade needs no new grant.
DO $$
DECLARE what text; who regrole;
BEGIN
    FOR what, who IN SELECT privilege_type, grantee FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
                     WHERE oid = 'identity_uploader_ledger'::regclass AND grantee <> 0 LOOP
        EXECUTE format('GRANT %s ON identity_uploader_keys TO %s', what, who);
    END LOOP;
END $$;

INSERT INTO identity_uploader_schema (version) VALUES (5) ON CONFLICT DO NOTHING;
