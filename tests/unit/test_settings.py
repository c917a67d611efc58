"""Where settings come from, and how a wrong one is reported."""

import pytest

from hawser.core.base.errors import InvalidInputError
from hawser.settings import ShipSettings
from hawser.site.mysql.connection import MySQL


def test_variables_override_secret_files_which_override_the_config_file(tmp_path, monkeypatch):
    config = tmp_path / "hawser.toml"
    text = 'Gateway_URL = "https://shore"\r\nmysql_dsn = "file"\r\nkafka = "file"\r\ncompression = "LZ4"\r\n'
    config.write_bytes(text.encode("utf-8-sig"))
    (tmp_path / "hawser_mysql_dsn").write_text("secret\n")
    (tmp_path / "hawser_kafka").write_text("secret\n")
    monkeypatch.setenv("HAWSER_SECRETS_DIR", str(tmp_path))
    monkeypatch.setenv("HAWSER_KAFKA", "variable")
    settings = ShipSettings.load(config)
    assert (settings.gateway_url, settings.compression) == ("https://shore", "lz4")
    assert (settings.mysql_dsn.get_secret_value(), settings.kafka) == ("secret", "variable")
    assert settings.backoff_max_seconds == 30


def test_the_error_names_a_missing_or_misspelt_setting(tmp_path):
    (tmp_path / "hawser.toml").write_text('gatway_url = "https://shore"\nmysql_dsn = "x"')
    with pytest.raises(InvalidInputError) as caught:
        ShipSettings.load(tmp_path / "hawser.toml")
    assert "Set HAWSER_GATEWAY_URL" in str(caught.value)
    assert 'Did you mean "gateway_url"?' in str(caught.value)


@pytest.mark.parametrize("dsn", ["mysql://hawser@db:3307?ssl=off", "mysql://hawser:old@db:3307?ssl=off"])
def test_a_separate_password_is_percent_encoded_into_the_dsn(dsn):
    settings = ShipSettings(mysql_dsn=dsn, mysql_password="1[a]/@%\\1:密", gateway_url="https://shore")
    assert settings.mysql_dsn.get_secret_value() == "mysql://hawser:1%5Ba%5D%2F%40%25%5C1%3A%E5%AF%86@db:3307?ssl=off"


@pytest.mark.parametrize("sign", "/?#")
async def test_a_dsn_with_an_unencoded_password_is_refused_without_reading_the_password_as_the_host(sign):
    with pytest.raises(InvalidInputError, match="percent-encoded") as refusal:
        await MySQL.connect(f"mysql://hawser:a@127.0.0.1:1{sign}b@127.0.0.1:2")
    assert "127.0.0.1" not in str(refusal.value)
