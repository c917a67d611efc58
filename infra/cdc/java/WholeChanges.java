package hawser.capture;

import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import org.apache.kafka.common.config.ConfigDef;
import org.apache.kafka.connect.data.Field;
import org.apache.kafka.connect.data.Struct;
import org.apache.kafka.connect.header.Headers;
import org.apache.kafka.connect.source.SourceRecord;
import org.apache.kafka.connect.transforms.Transformation;

/**
 * A transformation that keeps each record within Kafka's size limit. It also numbers the records, so that a missing one is
 * noticed, and marks the points from which the capture can be restarted.
 */
public class WholeChanges implements Transformation<SourceRecord> {
    /** The limit for a change's values. JSON's escapes can double their size, and Kafka accepts 64 MiB. */
    private static final long MAX_ROW_BYTES = 28L << 20;

    private record Text(Struct row, Field field, int length) {}

    private long number;
    private String restartPoint = "";

    @Override
    public SourceRecord apply(SourceRecord record) {
        if (record.value() instanceof Struct value) {
            if (value.schema().field("status") != null && "BEGIN".equals(value.get("status"))) return null;
            if (value.schema().field("op") != null) leaveOutLargest(value);
        }
        Headers headers = record.headers().duplicate().addString("hawser.number", Long.toString(number++));
        Map<String, ?> offset = record.sourceOffset();
        String point = offset.get("file") + "\0" + offset.get("pos") + "\0" + Objects.toString(offset.get("gtids"), "");
        if (!point.equals(restartPoint)) headers.addString("hawser.restart", restartPoint = point);
        Object value = record.value() instanceof OwnRecords.Value own ? own.fields : record.value();
        return record.newRecord(record.topic(), 0, null, null, record.valueSchema(), value, null, headers);
    }

    /** Drops the largest values until the change fits. A record that Kafka refuses would stop the capture of every table. */
    private static void leaveOutLargest(Struct change) {
        List<Text> texts = new ArrayList<>();
        long total = 0;
        for (String image : List.of("before", "after")) {
            Struct row = change.getStruct(image);
            if (row == null) continue;
            for (Field field : row.schema().fields()) {
                if (row.getWithoutDefault(field.name()) instanceof String text && text.length() > 64) {
                    int length = text.getBytes(StandardCharsets.UTF_8).length;
                    texts.add(new Text(row, field, length));
                    total += length;
                }
            }
        }
        texts.sort(Comparator.comparingInt(Text::length));
        while (total > MAX_ROW_BYTES) {
            Text largest = texts.remove(texts.size() - 1);
            largest.row().put(largest.field(), ExactValues.OVERSIZE + largest.length());
            total -= largest.length();
        }
    }

    @Override
    public ConfigDef config() {
        return new ConfigDef();
    }

    @Override
    public void configure(Map<String, ?> settings) {}

    @Override
    public void close() {}
}
