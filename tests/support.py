"""Set-ups that several test files share."""

import json

from rig.app import Verification
from rig.servers import DATABASE_PASSWORD


def batch(count, prefix="c", **fields):
    return [Verification(f"{prefix}{number}", **fields) for number in range(count)]


def limit_rights(world, index, *actions):
    """Gives one store temporary credentials that allow only these actions."""
    rule = {
        "Effect": "Allow",
        "Action": actions,
        "Resource": f"arn:aws:s3:::{world.name}/identity-material/*",
    }
    policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    sts = world.stack.minios[index].client("sts")
    keys = sts.assume_role(RoleArn="arn:aws:iam::1:role/unused", RoleSessionName="test", Policy=policy)["Credentials"]
    world.settings["store"][index] |= {
        "access_key": keys["AccessKeyId"],
        "secret_key": keys["SecretAccessKey"],
        "session_token": keys["SessionToken"],
    }


def use_plain_role(world):
    """Makes the worker log in as a new role with no rights, and returns its name."""
    world.app.sql(f"CREATE ROLE {world.name} LOGIN PASSWORD '{DATABASE_PASSWORD}'")
    world.settings["postgres"]["url"] = world.stack.postgres.url(world.name, user=world.name)
    return world.name


def as_spring_stored(world, verification, stores):
    """A row with a URL and objects, of which the ledger knows nothing."""
    world.app.add_rows([verification])
    for store in stores:
        store.put(verification.key, verification.material)
    statement = "UPDATE identity_verification SET material_info_url = %s WHERE certify_id = %s"
    world.app.sql(statement, world.stores[0].url_of(verification.key), verification.certify_id)
