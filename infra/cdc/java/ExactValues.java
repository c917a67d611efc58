package hawser.capture;

import com.github.shyiko.mysql.binlog.event.deserialization.ColumnType;
import com.github.shyiko.mysql.binlog.event.deserialization.json.JsonBinary;
import io.debezium.connector.binlog.event.BinlogDateTimeValue;
import io.debezium.connector.binlog.event.BinlogDateValue;
import io.debezium.spi.converter.CustomConverter;
import io.debezium.spi.converter.RelationalColumn;
import java.io.IOException;
import java.math.BigDecimal;
import java.nio.ByteBuffer;
import java.nio.charset.CharacterCodingException;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.time.LocalDate;
import java.time.LocalDateTime;
import java.time.Year;
import java.time.ZonedDateTime;
import java.util.Base64;
import java.util.BitSet;
import java.util.Properties;
import org.apache.kafka.connect.data.SchemaBuilder;

/**
 * Passes on each value as the binlog holds it. Debezium's own conversions lose data: BOOL 5 becomes true, REAL is
 * rounded, and text goes through Java's character tables, which differ from MySQL's. hawser/site/capture/debezium.py reads
 * this format.
 */
public class ExactValues implements CustomConverter<SchemaBuilder, RelationalColumn> {
    /** Starts a string that stands for bytes. Plain strings never hold this character. */
    static final String BASE64 = "\u0001b";
    /** Starts a string that stands for a value that was left out. The value's size follows. */
    static final String OVERSIZE = "\u0001x";
    /** Stands for a value that could not be read. Debezium would turn an exception into null, which looks like data. */
    static final String UNREADABLE = "\u0001?";
    static final int MAX_FIELD_BYTES = 8 << 20;

    @Override
    public void configure(Properties properties) {}

    /** Picks a column's converter by the name of its binlog type, which TableMaps has set as its type name. */
    @Override
    public void converterFor(RelationalColumn column, ConverterRegistration<SchemaBuilder> registration) {
        switch (ColumnType.valueOf(column.typeName())) {
            case TINY, SHORT, INT24, LONG, LONGLONG, BIT, YEAR, ENUM, SET ->
                registration.register(SchemaBuilder.int64().optional(), ExactValues::whole);
            case FLOAT, DOUBLE ->
                registration.register(SchemaBuilder.float64().optional(), raw -> raw instanceof Number n ? n.doubleValue() : null);
            case JSON -> registration.register(SchemaBuilder.string().optional(), ExactValues::json);
            default -> registration.register(SchemaBuilder.string().optional(), ExactValues::text);
        }
    }

    /** Converts an integer, which stays signed as in the binlog. An ENUM becomes its position, and a SET its bits. */
    private static Long whole(Object raw) {
        if (raw instanceof Number n) return n.longValue();
        if (raw instanceof BitSet bits) return bits.isEmpty() ? 0L : bits.toLongArray()[0];
        if (raw instanceof Year year) return year.getValue() == 1900 ? 0L : year.getValue();
        return null;
    }

    private static String json(Object raw) {
        if (!(raw instanceof byte[] bytes)) return null;
        if (bytes.length == 0) return "null";
        if (bytes.length > MAX_FIELD_BYTES) return OVERSIZE + bytes.length;
        try {
            JsonText text = new JsonText();
            JsonBinary.parse(bytes, text);
            return text.getString();
        } catch (IOException | RuntimeException error) {
            return UNREADABLE;
        }
    }

    private static String text(Object raw) {
        if (raw == null) return null;
        if (raw instanceof byte[] bytes) return bytes(bytes);
        if (raw instanceof BigDecimal number) return number.stripTrailingZeros().toPlainString();
        if (raw instanceof LocalDate d) return date(d.getYear(), d.getMonthValue(), d.getDayOfMonth());
        if (raw instanceof ZonedDateTime t) return text(t.toLocalDateTime());
        if (raw instanceof LocalDateTime t) {
            return text(t.toLocalDate()) + " " + time(t.getHour(), t.getMinute(), t.getSecond(), t.getNano() / 1000);
        }
        if (raw instanceof BinlogDateTimeValue t) {
            return date(t.getYear(), t.getMonth(), t.getDay()) + " "
                    + time(t.getHour(), t.getMinute(), t.getSecond(), t.getNanos() / 1000);
        }
        if (raw instanceof BinlogDateValue d) return date(d.getYear(), d.getMonth(), d.getDay());
        if (raw instanceof Duration signed) {
            // Debezium derives the nanoseconds in floating point, so they can fall just short.
            Duration t = signed.abs().plusNanos(500);
            return (signed.isNegative() ? "-" : "")
                    + time((int) t.toHours(), t.toMinutesPart(), t.toSecondsPart(), t.toNanosPart() / 1000);
        }
        return UNREADABLE;
    }

    static String bytes(byte[] bytes) {
        if (bytes.length > MAX_FIELD_BYTES) return OVERSIZE + bytes.length;
        for (byte b : bytes) {
            if (b >= 0 && b < ' ' && b != '\n' && b != '\r' && b != '\t') return base64(bytes);
        }
        try {
            return StandardCharsets.UTF_8.newDecoder().decode(ByteBuffer.wrap(bytes)).toString();
        } catch (CharacterCodingException notUtf8) {
            return base64(bytes);
        }
    }

    private static String base64(byte[] bytes) {
        return BASE64 + Base64.getEncoder().encodeToString(bytes);
    }

    static String date(int year, int month, int day) {
        return pad(year, 4) + "-" + pad(month, 2) + "-" + pad(day, 2);
    }

    static String time(int hour, int minute, int second, int micros) {
        return pad(hour, 2) + ":" + pad(minute, 2) + ":" + pad(second, 2) + (micros == 0 ? "" : "." + pad(micros, 6));
    }

    private static String pad(int number, int width) {
        String digits = Integer.toString(number);
        return "0".repeat(Math.max(0, width - digits.length())) + digits;
    }
}
