package hawser.capture;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.IOException;
import java.io.InputStreamReader;
import java.io.StringReader;
import java.net.Socket;
import java.net.URI;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Locale;
import java.util.Map;
import java.util.Properties;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import kafka.Kafka;
import kafka.tools.StorageTool;
import org.apache.kafka.common.Uuid;
import org.apache.kafka.connect.cli.ConnectStandalone;

/** Starts Kafka or the capture in the current folder. Each $name in their settings is the variable HAWSER_NAME. */
public class Launch {
    private static final Pattern NAME = Pattern.compile("\\$([a-z_]+)");
    private static final Map<String, String> DEFAULTS = Map.of(
            "listen_host", "127.0.0.1",
            "kafka_host", "127.0.0.1",
            "kafka_port", "9092",
            "controller_port", "9093",
            "connect_port", "8083",
            "mysql_host", "127.0.0.1",
            "mysql_port", "3306",
            "mysql_user", "hawser_capture",
            "server_id", "54321");

    public static void main(String[] arguments) throws IOException {
        switch (arguments.length == 1 ? arguments[0] : "") {
            case "kafka" -> kafka(fill("kafka"));
            case "capture" -> ConnectStandalone.main(new String[] {fill("connect"), fill("connector")});
            case "health" -> health();
            default -> refuse("Say kafka, capture or health.");
        }
    }

    private static void kafka(String settings) {
        if (!Files.exists(Path.of("data/meta.properties"))) {
            String[] format = {"format", "--cluster-id=" + Uuid.randomUuid(), "--config", settings};
            StorageTool.execute(format, System.out);
        }
        Kafka.main(new String[] {settings});
    }

    /** Checks Kafka or the capture, whichever runs in this folder. Throws if it does not answer. */
    private static void health() throws IOException {
        if (Files.exists(Path.of("kafka.properties"))) {
            new Socket("127.0.0.1", Integer.parseInt(variable("kafka_port"))).close();
        } else {
            String status = "http://127.0.0.1:" + variable("connect_port") + "/connectors/hawser/status";
            URI.create(status).toURL().openStream().close();
        }
    }

    /** Writes NAME.properties, with whatever the site has put in NAME.local.properties. */
    private static String fill(String name) throws IOException {
        var settings = new Properties();
        String file = name + ".properties";
        try (var template = new InputStreamReader(Launch.class.getResourceAsStream("/" + file), UTF_8)) {
            settings.load(template);
        }
        settings.replaceAll((key, value) ->
                NAME.matcher((String) value).replaceAll(found -> Matcher.quoteReplacement(variable(found.group(1)))));
        Path local = Path.of(name + ".local.properties");
        if (Files.exists(local)) {
            settings.load(new StringReader(Files.readString(local).replace("\uFEFF", "")));
        }
        try (var filled = Files.newOutputStream(Path.of(file))) {
            settings.store(filled, "Written at each start. Your own settings go in " + local);
        }
        return file;
    }

    private static String variable(String name) {
        String variable = "HAWSER_" + name.toUpperCase(Locale.ROOT);
        String value = System.getenv().getOrDefault(variable, "").strip();
        if (value.isEmpty() && !DEFAULTS.containsKey(name)) {
            refuse("Set " + variable + ".");
        }
        return value.isEmpty() ? DEFAULTS.get(name) : value;
    }

    private static void refuse(String reason) {
        System.err.println(reason);
        System.exit(2);
    }
}
